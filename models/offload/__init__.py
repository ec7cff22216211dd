"""Weights that do not stay on the device: which they are, and how they are streamed or computed on the host."""
