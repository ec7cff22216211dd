"""How ranks start, find their place and each other, and agree on the model's files."""
