"""The grammars that hold a chat's answer to its schema and its tools."""
