"""Published feature files, in and out of a store. See docs/reference/feature-files.md."""
