"""`deepseek-det check`: asks running servers the same thing in many ways."""
