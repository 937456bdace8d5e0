"""What is settled before a model loads: flags, model configs, hardware and the fingerprint."""
