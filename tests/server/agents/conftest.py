import os
import shutil
import subprocess
from pathlib import Path

import pytest

MCP_SERVERS = ("everything", "filesystem", "memory")
PACKAGES = ["@anthropic-ai/claude-code", "@openai/codex", "zod"]
PACKAGES += [f"@modelcontextprotocol/server-{name}" for name in MCP_SERVERS]


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """The programs of the packages. NPM_FOLDER may name a folder in which they are installed."""
    if not (folder := os.environ.get("NPM_FOLDER")):
        if not shutil.which("npm"):
            pytest.skip("needs npm")
        folder = tmp_path_factory.mktemp("npm")
        subprocess.run(["npm", "install", "--prefix", folder, *PACKAGES], check=True)
    return Path(folder) / "node_modules" / ".bin"
