"""The Triton kernels of short causal convolution.

Both passes work on the depthwise kernels' strips. What packing and states add is worked out by
small launches around them, in `packing` and `states`, so that each pass stays one walk over memory.
"""
