"""`convolt bench`: checking convolt on layers and models, and timing it beside PyTorch."""
