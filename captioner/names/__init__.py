"""Lists of things that a model can name without having learned their words."""
