"""The ONNX graphs that the engines run."""
