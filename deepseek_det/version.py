__version__ = "0.2.0"

# Raised by hand whenever a change moves the bits of an answer.
NUMERICS_VERSION = 2
# For each version, the attention backends whose bits it left alone.
SPARED_BACKENDS = {2: ("torch_native", "triton", "flashinfer")}


def numerics_version(attention_backend: object) -> int:
    """The last that changed this backend's bits, so that the others' transcripts still verify."""
    version = NUMERICS_VERSION
    while attention_backend in SPARED_BACKENDS.get(version, ()):
        version -= 1
    return version
