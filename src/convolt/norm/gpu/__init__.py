"""The norms' Triton kernels.

They see a tensor as (outer, channels, positions), and work on tiles of channels by positions.
Strides are arguments, so one kernel serves both memory orders, and can change from one to the
other. A statistic that spans CTAs takes three launches: each CTA reduces its tiles by channel,
a small kernel combines those parts in a fixed order, and a third writes the result.
"""
