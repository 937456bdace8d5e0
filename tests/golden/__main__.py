"""Print this machine's golden digests, and record them: python -m tests.golden [BACKEND ...]"""

import argparse
import json
import sys
from pathlib import Path

from deepseek_det import StartupError
from deepseek_det.tools.digests.measure import MODELS, measure

from .digests import breaks_the_promise, device_of, file_name, folder_of, recorded


def main():
    parser = argparse.ArgumentParser("python -m tests.golden", description=__doc__)
    parser.add_argument(
        "backends", nargs="*", default=["torch_native"], help=f"of {', '.join(MODELS)}"
    )
    parser.add_argument(
        "--folder", type=Path, help="where the files go, if not to their usual place"
    )
    parser.add_argument(
        "--path", action="store_true", help="print each file's path, and compute nothing"
    )
    options = parser.parse_args()
    for backend in options.backends:
        if backend not in MODELS:
            parser.error(f"{backend}: choose from {', '.join(MODELS)}")
        path = (options.folder or folder_of(backend)) / file_name(backend)
        print(path, flush=True)
        if options.path:
            continue
        before = recorded(path)
        found = {
            name: measure(backend, name, device=device_of(backend)) for name in MODELS[backend]
        }
        print(text := json.dumps(found, indent=2))
        if moved := [
            name for name in found if breaks_the_promise(found[name], before.get(name, {}))
        ]:
            sys.exit(
                f"Not recorded: the bits of {', '.join(moved)} changed, "
                "so raise NUMERICS_VERSION first"
            )
        path.write_text(text + "\n")


try:
    main()
except StartupError as error:
    sys.exit(str(error))
