"""The HTTP server, with a folder for each API. It imports no torch."""
