"""Decoders for image files and video frames, and scaling of high-bit-depth pixels to 8 bits."""
