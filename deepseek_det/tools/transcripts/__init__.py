"""Transcripts: `run` writes a file of exact answers,
and `verify` checks one with a prefill for each answer.
"""
