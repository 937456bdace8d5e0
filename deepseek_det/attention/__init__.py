"""Attention backends: each turns the lengths of a step into calls of one library's kernels."""
