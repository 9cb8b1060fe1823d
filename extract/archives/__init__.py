"""Images inside WebDataset tars and Hugging Face Parquet files, read without unpacking.

An archive counts as a folder: the image `a.jpg` of `0.tar` has the path `0.tar/a.jpg`.
"""

from extract.archives.members import ArchiveError, Member, split_path
from extract.archives.reading import MemberReader, list_images, on_disk

__all__ = ["ArchiveError", "Member", "MemberReader", "list_images", "on_disk", "split_path"]
