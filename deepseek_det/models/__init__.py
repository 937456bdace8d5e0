"""One short file for each family: its config's keys, and the layout of its weights."""
