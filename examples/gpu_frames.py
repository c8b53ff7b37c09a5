"""Segment a frame that is already on the GPU without copying it, and get the mask on the GPU."""

import cupy
import skimage.data

from tokencut_rt import TokenCut

# A decoder's or a camera's output; a PyTorch CUDA tensor works as well.
frame = cupy.asarray(skimage.data.coffee())

with TokenCut(device="cuda") as cut:
    cut.warmup(size_wh=(600, 400))
    found = cut(frame).to_gpu()
    print(f"mean colour of the object: {frame[found.mask].mean(0).round().tolist()}")
