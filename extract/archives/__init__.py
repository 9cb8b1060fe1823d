"""Images inside WebDataset tars and Hugging Face Parquet files, read without unpacking.

An archive counts as a folder: the image `a.jpg` of `0.tar` has the path `0.tar/a.jpg`.
"""
