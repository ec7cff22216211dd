"""One module for each value of `task`."""
