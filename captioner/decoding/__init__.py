"""Search, sampling, ranking and ensembles, written once for all models.

Importing the package imports no torch, which an ONNX bundle does without.
"""
