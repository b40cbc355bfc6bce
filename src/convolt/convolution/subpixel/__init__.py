"""A convolution of an input that is upsampled by nearest neighbour, as sub-pixel phases.

Neighbouring taps read copies of one pixel, so their weights can be summed first. The layer is then
a transposed convolution of the small input, with the factor as its stride: 3x3 taps after 2x
upsampling fold into 4x4, of which each result reads 4 and not 9.
"""
