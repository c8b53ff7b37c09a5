"""Frame sources: files, directories, recordings and cameras."""
