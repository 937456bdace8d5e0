"""The chat formats of models that are published without a Jinja template."""
