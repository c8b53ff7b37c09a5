"""The single-file model: a static ONNX graph from frames to boxes, scores and masks.

This package does not import the runtime. `tokencut_rt.export` passes in the runtime's constants,
and the tests compare each subgraph with the runtime's result.
"""
