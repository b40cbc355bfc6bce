"""Parts of Triton kernels: indexing, the epilogue and copies."""
