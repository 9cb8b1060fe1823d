"""Pixels to features. Knows nothing of words or of Ray."""
