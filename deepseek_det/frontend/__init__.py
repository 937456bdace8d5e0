"""Between callers and the core: validation, text, and answers in SGLang's format.

No tensors, no HTTP.
"""
