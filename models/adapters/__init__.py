"""LoRA adapters and tuned prompts: their files, and the side paths that apply them beside the packed weights."""
