"""The engine's operations with their backward passes."""
