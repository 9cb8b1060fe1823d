"""Lists of things that a model can name without having learned their words. See docs/names.md."""
