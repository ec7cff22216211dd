"""What a layer keeps for a sequence: its KV cache, or its recurrent state."""
