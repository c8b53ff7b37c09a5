"""The stages that an image passes through, on the CPU or on a GPU, and batching."""
