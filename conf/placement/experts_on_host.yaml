# Routed experts stay in the host's memory. A prompt streams those that it chooses, and decoding computes them there.
- match: {class: RoutedExperts}
  prefill_device: device
  generate_device: host
