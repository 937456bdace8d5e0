"""python -m deepseek_det.test.test_deterministic: SGLang's name for `deepseek-det check`."""

import sys

from ..tools.cli import main

if __name__ == "__main__":
    sys.exit(main(["check", *sys.argv[1:]]))
