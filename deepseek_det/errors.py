class StartupError(ValueError):
    """The flags, the checkpoint or the machine cannot give what was asked for.

    The message says which, and why.
    """


class RequestError(ValueError):
    """One request is refused. The message names the field; other requests are not affected."""


class ContextOverflow(RequestError):
    """A prompt and its answer cannot fit. Each API has words for this, on which agents act."""

    def __init__(self, message: str, most: int, tokens: int | None = None) -> None:
        super().__init__(message)
        self.most = most
        self.tokens = tokens  # unless it was refused uncounted


class EngineError(RuntimeError):
    """The engine could not answer a valid request."""


class NotRecorded(EngineError):
    """The server's transcript cannot take an answer."""


class InputError(ValueError):
    """A file cannot be used. The message names it, and the line where there is one."""


class RemoteError(RuntimeError):
    """Another server could not be reached, or refused a request."""

    def __init__(self, message: str, status: int | None = None, refusal: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.refusal = refusal  # the message in the server's JSON error, if it sent one
