"""What all operators share: geometry, views, options, the algorithm protocol and the plan cache."""
