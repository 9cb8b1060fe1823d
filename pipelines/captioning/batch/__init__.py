"""Captioning many images: resumable, and on Ray if asked. See docs/guides/captioning.md."""
