"""Input and output: frame sources, decoders, and result sinks. This package runs no inference."""
