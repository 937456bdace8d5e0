"""The kernels' promises on a CPU, built from the torch operations whose bits do not follow the batch.

Those are the correctly rounded element-wise ones, `exp`, `log`, maxima, stable sorts, and products of one fixed shape.
`sum`, `silu`, `sigmoid` and products of varying shape are not among them.
"""
