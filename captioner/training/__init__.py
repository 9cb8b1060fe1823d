"""Training: one loop, and any list of stages."""
