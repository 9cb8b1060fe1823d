"""Published feature files, in and out of a store. See docs/published-features.md."""
