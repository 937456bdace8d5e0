"""Reads reasoning and tool calls out of an answer, in each model family's own notation."""
