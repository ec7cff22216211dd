"""The Hydra config files that ship with the program."""
