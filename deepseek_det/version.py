__version__ = "0.3.0"

# Raised by hand whenever a release moves the bits of an answer.
NUMERICS_VERSION = 3
