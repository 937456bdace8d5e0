"""HTTP routes. No tensors."""
