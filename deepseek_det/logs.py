"""Log records of one line each, so that no text from a request can pass for another record."""

import logging


def one_line(text: str) -> str:
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return one_line(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        """A traceback follows its record, indented."""
        return "\n    ".join(map(one_line, super().format(record).split("\n")))


def configure_logging(level: str, name: str = "deepseek_det") -> None:
    """Set a package's level, and give it a handler unless the program has its own."""
    logger = logging.getLogger(name)
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
