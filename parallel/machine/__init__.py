"""A rank's hardware: its device, cores and memory, and how fast and how long it computes."""
