"""verl's own trainer as a script, on a Ray cluster that reaches no other machine."""

import runpy

from ray._private.node import Node

if __name__ == "__main__":
    # Ray's dashboard process asks clouds' metadata services, even with usage reports turned off.
    Node.start_api_server = lambda *arguments, **options: None
    runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
