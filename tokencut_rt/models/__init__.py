"""The model store: backbones, checkpoints, detector files, their ONNX graphs and the cache."""
