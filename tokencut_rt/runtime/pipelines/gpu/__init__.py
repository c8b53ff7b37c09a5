"""The pipeline on a GPU: stream slots, buffers, uploads and CUDA graphs."""
