"""Times captioner beside its peers: `python -m benchmarks.speed`."""
