"""Our operators in terms of torch's, which `torch.onnx.export` turns into standard nodes.

Sizes may be symbolic here, and strides mean nothing.
"""
