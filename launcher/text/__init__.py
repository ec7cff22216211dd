"""Text to tokens and back, from the GGUF file alone."""
