class StartupError(ValueError):
    """The flags, the checkpoint or the machine cannot give what was asked for.

    The message says which, and why.
    """


class RequestError(ValueError):
    """One request is refused. The message names the field; other requests are not affected."""


class EngineError(RuntimeError):
    """The engine could not answer a valid request."""
