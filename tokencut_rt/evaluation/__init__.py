"""Dataset readers, metrics and scorers."""
