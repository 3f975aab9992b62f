"""Our own decoder, written over the kernels."""
