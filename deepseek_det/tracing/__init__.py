"""Records every operation of a forward pass, and finds the first in which two sides differ."""
