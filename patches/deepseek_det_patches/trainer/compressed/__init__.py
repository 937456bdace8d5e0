"""DeepSeek-V4 and V4.1 in a trainer: their names, their cache and their gradients."""
