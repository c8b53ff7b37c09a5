"""Recognition of objects from examples: descriptors, embeddings, the gallery and its classifier."""
