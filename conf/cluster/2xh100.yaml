# Two GPUs of a server, joined by NVLink. Bandwidths are in GB/s, and latencies in microseconds.
nodes:
  - cards: [{model: h100, count: 2}]
    memory: 480GiB
    cores: 28
    bandwidth: 150
    link: {bandwidth: 450, latency: 5}
