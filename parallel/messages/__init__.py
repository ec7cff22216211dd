"""How ranks talk: control messages, steps, hidden states and collectives."""
