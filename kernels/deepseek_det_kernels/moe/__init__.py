"""Routing tokens to experts, and the experts' products."""
