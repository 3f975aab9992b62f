"""Triton kernels and CUDA graphs. Under TRITON_INTERPRET=1 the same kernels run on a CPU, for tests."""
