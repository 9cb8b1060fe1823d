"""What a stage learns from: each objective turns a batch of images into the terms of a loss."""
