# Two servers of 80 GB GPUs with NVLink, and 200 Gb/s InfiniBand between them.
nodes:
  - count: 2
    cards: [{model: a100, count: 8}]
    memory: 1000GiB
    cores: 128
    bandwidth: 400
    link: {bandwidth: 300, latency: 5}
network: {bandwidth: 200Gb/s, latency: 15}
