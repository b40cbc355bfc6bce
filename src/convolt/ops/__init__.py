"""Our operators as torch sees them: registration, fake tensors, autograd and vmap."""
