"""`unfold` and `fold`: an image's patches as columns, and back."""
