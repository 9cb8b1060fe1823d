"""From a plan of rows, seeds and sweeps to a paper's table. See docs/guides/studies.md."""
