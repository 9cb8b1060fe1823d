"""Decoding a split and scoring it, for validation and every command."""
