"""What turns prepared pictures into captions: our models in torch or ONNX, or any of `hf:`."""
