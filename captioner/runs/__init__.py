"""A run: the folder that training writes. See docs/reference/formats.md."""

import lazy_loader

# `Run` needs torch, which looking at a `RunFolder` does not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
