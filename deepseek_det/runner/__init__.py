"""Runs a scheduled batch on the device: prepare, forward, sample."""
