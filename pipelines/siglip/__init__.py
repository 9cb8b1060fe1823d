"""SigLIP's text tower, and the score of how well a caption fits its picture."""
