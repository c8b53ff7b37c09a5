"""Training of a detector without human labels."""
