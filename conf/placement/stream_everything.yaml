# No matrix stays on the device, and each pass streams those that it reads. Tokens are looked up on the host.
- match: {class: Matrix}
  resident: false
  prefill_device: device
  generate_device: device
