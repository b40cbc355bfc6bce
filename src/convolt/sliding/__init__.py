"""The linear map from an image to its windows, and its adjoint: what patches and pooling share."""
