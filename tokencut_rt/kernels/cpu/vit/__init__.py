"""A complete ViT forward pass in int8, as one kernel.

Activations are stored in *panels*: float32 (channels, LANES) arrays with one token per SIMD lane.
Every normalisation, range and softmax therefore reduces over rows, and never across a vector. A
panel is two registers wide, so LANES depends on the microkernel.
"""
