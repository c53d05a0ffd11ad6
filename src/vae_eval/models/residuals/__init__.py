"""How far real values lie from what the decoder expects, in its own standard deviations."""
