"""The data structures that the runtime's stages exchange: frames, geometry, masks and results."""
