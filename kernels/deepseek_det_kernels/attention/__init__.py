"""Attention over the KV pool, and writing to it."""
