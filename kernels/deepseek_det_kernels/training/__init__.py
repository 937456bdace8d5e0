"""Kernels that only a trainer runs: the rounding of master weights, and backward passes."""
