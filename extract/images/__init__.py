"""Finding, decoding and normalising images."""

from extract.images.decoding import ImageError, decode_image, load_image
from extract.images.finding import FoundImage, find_images

__all__ = ["FoundImage", "ImageError", "decode_image", "find_images", "load_image"]
