"""Writing a trained network for inference, as ONNX or as MXNet's files, and checking what was written."""
