"""The KV cache: the pool's memory, and the radix tree that says who owns each slot."""
