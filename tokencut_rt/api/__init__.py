"""`TokenCut` and its helpers, which connect the input sources to the runtime."""
