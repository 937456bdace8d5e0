"""The same arithmetic inside other programs."""
