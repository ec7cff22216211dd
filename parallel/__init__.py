"""Who holds and sends what."""
