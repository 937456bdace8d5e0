"""Guesses at a request's next tokens. A step keeps those that it draws itself, so no bit moves."""
