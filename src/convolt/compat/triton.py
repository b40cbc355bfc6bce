"""How Triton's releases differ. Checked on 3.6 to 3.9; importing this imports Triton."""

import triton

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))

# Whether an operand of `tl.dot` that came through `tl.join` gets a layout with twice the depth in
# each lane. A wrong guess costs shuffles, and never changes a result.
JOIN_WIDENS_OPERANDS = RELEASE < (3, 8)

# Whether Hopper's fp8 products are known to leave their accumulators alone; see `int8_products`.
# A wrong guess would change results, so a newer release has to be checked on a GPU first.
INT8_CAN_POSE_AS_FP8 = RELEASE <= (3, 8)
