"""DrawSettings and log-softmax over the vocabulary."""
