"""What a caller asks to generate: its fields, limits and grammar, and the answer it gets."""
