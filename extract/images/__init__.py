"""Finding, decoding and normalising images."""
