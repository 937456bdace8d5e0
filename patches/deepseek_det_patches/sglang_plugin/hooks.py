"""SGLang's hook registry, made to fail aloud."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from deepseek_det.errors import StartupError

Hook = Callable[..., Any]  # takes SGLang's own function, then that function's arguments


def lookup(target: str) -> Any:
    """What a dotted name under `sglang.srt` stands for at this moment."""
    try:
        return pkgutil.resolve_name(f"sglang.srt.{target}")
    except (ImportError, AttributeError) as error:
        raise StartupError(
            f"deepseek-det needs sglang.srt.{target}, and this SGLang lacks it: {error}"
        ) from error


class Hooks:
    """Puts hooks in place, and remembers which of them SGLang has called."""

    def __init__(self) -> None:
        self._reached: set[str] = set()

    def add(self, hooks: Mapping[str, Hook]) -> None:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        before = {target: lookup(target) for target in hooks}
        for target, hook in hooks.items():
            HookRegistry.register(
                f"sglang.srt.{target}", self._noted(target, hook), HookType.AROUND
            )
        HookRegistry.apply_hooks()
        for target, original in before.items():
            if lookup(target) is original:
                raise StartupError(
                    f"deepseek-det's hook on sglang.srt.{target} did not take effect: "
                    "SGLang has logged why, "
                    "or another plugin hooked it first"
                )

    def confirm(self, target: str, call: Callable[[], object]) -> None:
        """Run `call`, and stop unless it passes through the hook on `target`."""
        self._reached.discard(target)
        call()
        if target not in self._reached:
            raise StartupError(
                f"deepseek-det's hook on sglang.srt.{target} is in place, but SGLang goes around it"
            )

    def _noted(self, target: str, hook: Hook) -> Hook:
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._reached.add(target)
            return hook(*args, **kwargs)

        return noted
