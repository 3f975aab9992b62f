"""Hardware: one set of operations, in plain torch, in C++ and in Triton."""
