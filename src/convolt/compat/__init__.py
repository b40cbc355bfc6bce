"""What differs between releases of torch and Triton, and what neither of them promises to keep."""
