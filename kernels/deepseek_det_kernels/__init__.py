"""Batch-invariant kernels: tensors in, tensors out.

Internal to deepseek-det; `cpu` mirrors the Triton ones.
"""
