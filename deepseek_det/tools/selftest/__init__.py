"""`deepseek-det selftest`: the proof, on an operator's machine, that its cards work together."""
