"""verl's own trainer as a script, on a Ray cluster that reaches no other machine."""

import fcntl
import runpy
import socket
import struct

from ray._private.node import Node

SET_INTERFACE_FLAGS = 0x8914
IS_UP = 1

if __name__ == "__main__":
    with socket.socket() as handle:  # a new network namespace has its loopback down
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", IS_UP))
    # Ray's dashboard process asks clouds' metadata services, even with usage reports turned off.
    Node.start_api_server = lambda *arguments, **options: None
    runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
