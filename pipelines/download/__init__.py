"""Fetching public data sets and word vectors."""
