"""Each layer's arithmetic, written once over a set of ops. docs/numerics.md lists the rounding points."""
