"""The side of transcripts that needs a model: recording answers, and judging claimed ones."""
