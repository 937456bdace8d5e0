import logging


def configure_logging(level: str) -> None:
    """Set the package's level, and give it a handler unless the program has its own."""
    logger = logging.getLogger("deepseek_det")
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
