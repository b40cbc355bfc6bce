"""From layers to launches. These modules import Triton, so algorithms import them late."""
