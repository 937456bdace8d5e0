__version__ = "0.2.0"

# Raised by hand whenever a change moves the bits of an answer. It is part of the fingerprint.
NUMERICS_VERSION = 1
