"""A module with a `run(config)` for each value of `task`, and what several of them share."""
