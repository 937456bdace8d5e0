"""Training of a quantized checkpoint: 16-bit masters, which every pass and update quantizes."""
