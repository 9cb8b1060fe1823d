"""Captioning many images: resumable, and on Ray if asked. See docs/captioning.md."""
