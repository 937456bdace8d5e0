"""The kernels' promises on a CPU,
built from the torch operations whose bits do not follow the batch.

Those are the correctly rounded element-wise ones, `exp`, `log`, maxima, stable sorts, and the sums
and products of `primitives.py` and `matmul.py`. `silu`, `sigmoid`, and torch's sums and products in
general are not among them.
"""
