"""The ranks that share a model: their layout, their processes and their collectives."""
