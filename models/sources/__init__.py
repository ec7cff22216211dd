"""From the value of `model=` to files on this host: local ones, downloads, and cached conversions."""
