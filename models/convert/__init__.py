"""Hugging Face safetensors folders to GGUF. This module imports nothing heavy, so a cache can be looked up quickly."""

from models.errors import UserError

# Cached conversions are keyed by it: raise it whenever the same folder would give a different file.
VERSION = 1
QUANTS = ("F32", "F16", "BF16", "Q8_0", "Q4_0")
DEFAULT_QUANT = "Q8_0"
# Starts the name of the folder, beside the output, that holds a file until it is whole.
STAGING_PREFIX = ".converting-"


def checked_quant(quant: str) -> str:
    if quant.upper() not in QUANTS:
        raise UserError(
            f"A safetensors model cannot be converted to {quant!r}. Choose one of {', '.join(QUANTS)}, "
            "or use a GGUF repository of the model."
        )
    return quant.upper()
