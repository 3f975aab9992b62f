"""The C++ kernels. Each instruction set has a library of its own, loaded only on a processor that can run it."""
