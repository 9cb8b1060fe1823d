"""Caption files, the tokenizer, the vocabulary and batches."""
