"""The table in docs/results.md, and the starter model: `python -m benchmarks.flickr8k`."""
