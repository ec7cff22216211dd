"""The pieces that families are built from. Each declares its own slice of the weights."""
