"""Conversations: templates and encodings, and the parsers of tool calls and reasoning."""
