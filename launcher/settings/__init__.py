"""Every key, with its default, its limits and its line in `--help`."""

from launcher.settings.config import DEFAULT_MODEL, Config
from launcher.settings.engine import Limits, Sampling
from launcher.settings.keys import Form
from launcher.settings.validation import flatten, keys_of, leaves, unknown_key, validate

__all__ = [
    "DEFAULT_MODEL",
    "Config",
    "Form",
    "Limits",
    "Sampling",
    "flatten",
    "keys_of",
    "leaves",
    "unknown_key",
    "validate",
]
