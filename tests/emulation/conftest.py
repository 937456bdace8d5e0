from tests.tools.conftest import command

__all__ = ["command"]
