"""A module for each shape of file, with `recognises(source)` and `read(source, into)`.

`read` delivers the images and their captions, and returns the format's name.
"""
