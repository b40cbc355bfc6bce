"""Parts of Numba kernels: pointers, SIMD vectors, compiling and launching."""
