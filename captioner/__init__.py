"""Features to words: data, models, decoding, training and metrics."""
