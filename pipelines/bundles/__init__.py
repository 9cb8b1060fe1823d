"""A run together with its extractor, for other machines. See docs/guides/deploying.md."""
