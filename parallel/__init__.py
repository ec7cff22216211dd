"""Tensor, pipeline, expert and data parallelism: what each rank holds and sends, and the workers that run it."""
