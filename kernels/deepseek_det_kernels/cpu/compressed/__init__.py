"""The CPU forms of compressed attention and of Engram."""
