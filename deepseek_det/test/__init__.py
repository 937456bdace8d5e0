"""Entry points under SGLang's names."""
