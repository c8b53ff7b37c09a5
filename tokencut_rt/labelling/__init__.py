"""Auto-labelling of a directory tree: a crash-safe journal, and the dataset files built from it."""
