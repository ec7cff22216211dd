"""A package only so that the scripts are installed, for task=plan to fill in."""
