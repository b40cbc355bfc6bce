"""Our operators in terms of torch's, which `torch.onnx.export` turns into standard nodes.

Compiled models use the convolution here for the layers that they leave to torch.

Sizes may be symbolic here, and strides mean nothing.
"""
