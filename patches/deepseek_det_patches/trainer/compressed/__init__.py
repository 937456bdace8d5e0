"""DeepSeek-V4 in a trainer: its names, its cache and its gradients."""
