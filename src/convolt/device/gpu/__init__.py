"""What Triton kernels share: indexing, tiles of pixels, registers, the epilogue, copies."""
