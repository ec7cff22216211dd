"""Rank 0's side of training: rows to examples, the switch between the phases, and a run's folder."""
