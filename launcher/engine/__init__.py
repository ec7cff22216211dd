"""Turns requests into steps of the pipeline."""
