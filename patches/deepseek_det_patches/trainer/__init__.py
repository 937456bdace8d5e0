"""A transformers model that computes with the server's layers.

Forward passes call the server's kernels, so they have its bits. Backward passes are plain torch:
close to the true gradient, and free of floating-point atomics, so they repeat from run to run.
"""
