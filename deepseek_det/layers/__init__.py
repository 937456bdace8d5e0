"""Each layer's arithmetic, written once over a set of ops.
docs/reference/numerics.md lists the rounding points.
"""
