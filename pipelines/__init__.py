"""Joins `extract` to `captioner`: the Ray pool, pixels to captions, report, server, commands."""
