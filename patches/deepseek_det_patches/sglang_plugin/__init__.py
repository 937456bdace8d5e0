"""Our kernels and sampler inside SGLang's deterministic mode.
docs/reference/sglang-plugin.md says what that promises.

SGLang imports this module whether or not the plugin is on, and carries on if the import fails.
So nothing that could be missing is imported before `register` can stop the process.
"""

import os
import traceback

__all__ = ["register"]

SWITCH = "DEEPSEEK_DET_SGLANG"


def register() -> None:
    """The `sglang.srt.plugins` entry point. It does nothing unless DEEPSEEK_DET_SGLANG is 1."""
    setting = os.environ.get(SWITCH, "")
    if setting in ("", "0"):
        return
    # SGLang logs an Exception from a plugin and serves without it. SystemExit gets through.
    if setting != "1":
        raise SystemExit(f"{SWITCH} must be 1 or 0, not {setting!r}")
    try:
        from .install import install

        install()
    except Exception as error:
        traceback.print_exc()
        raise SystemExit(f"{SWITCH}=1, but the plugin cannot start: {error}") from error
