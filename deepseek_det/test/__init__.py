"""Checks that users run against a live server."""
