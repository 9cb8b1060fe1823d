"""`evaluate` and `compare`, for any captioner that `--run` can name."""
