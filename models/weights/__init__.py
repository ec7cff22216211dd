"""GGUF files: their headers, the slices that a rank holds, and loading."""
