"""The loop that owns the model: scheduler, caches, runner and sampler. Token ids in, token ids out."""
