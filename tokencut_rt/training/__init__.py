"""Unsupervised learning: fitting a prior head, and training a detector."""
