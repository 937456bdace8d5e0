"""Decides what each step computes, and takes in its results. Ids and lengths; no tensors."""
