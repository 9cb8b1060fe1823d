"""Pixels to features. Knows nothing of captions or of Ray."""
