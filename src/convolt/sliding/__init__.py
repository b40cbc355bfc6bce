"""The linear map from an image to its windows, on which patches and pooling are built."""
