"""How the scoring kernels keep sums of squares within fp32.

A vector whose norm is below SMALL_NORM or above LARGE_NORM is multiplied by that side's boost, and
added up again. A boost is a power of two, so it changes no rounding.
"""

SMALL_NORM, SMALL_BOOST = 2.0**-50, 2.0**100
LARGE_NORM, LARGE_BOOST = 2.0**60, 2.0**-80
