"""Pauses, weight updates and released memory: all that changes what the core serves with."""
