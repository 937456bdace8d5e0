from pathlib import Path

from tests.tools.conftest import command, server

__all__ = ["command", "server"]

# Each was written by the release that it names, and is never changed.
FROZEN = Path(__file__).with_name("frozen")
