"""Digests of small models' answers, and those that an H100 gave."""
