"""Pictures to captions: the loader, the engines, the batch job and the outputs."""
