"""The CPU forms of the sampler's kernels."""
