"""The loop that owns the model, its controls and its process. Token ids only; no HTTP."""
