"""What turns prepared pictures into captions: torch, or ONNX Runtime without it."""
