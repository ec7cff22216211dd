# A workstation.
nodes:
  - {cards: [4090], memory: 192GiB, cores: 16, bandwidth: 80}
