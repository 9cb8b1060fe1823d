"""Joins `extract` and `captioner` into the jobs that users run."""
