# A server with NVLink.
nodes:
  - cards: [{model: h100, count: 8}]
    memory: 2000GiB
    cores: 112
    bandwidth: 600
    link: {bandwidth: 450, latency: 5}
