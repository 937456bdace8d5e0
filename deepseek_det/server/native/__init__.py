"""SGLang's own API: /generate and the tokenizer's routes."""
