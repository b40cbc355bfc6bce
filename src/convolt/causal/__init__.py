"""Short causal depthwise convolution, as language models use it: packed, and token by token."""
