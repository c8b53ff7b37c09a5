"""Inference: engines, segmentation methods, refinement, pipelines and tracking."""
