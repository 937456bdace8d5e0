"""A server and its trainer in two network namespaces, joined by a virtual cable.

It runs as `unshare -rn python -m tests.distributed.connections.namespaces SERVED NEW`,
and prints the answers.
"""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import torch

from deepseek_det.distributed.weight_group import Membership, WeightGroup
from tests.engine.updates.broadcaster import beside, described
from tests.engine.updates.versions import tensors_of

TRAINER = "10.77.0.1"
SERVER = "10.77.0.2"
GROUP_PORT = 5000
QUESTION = {
    "input_ids": [5, 6, 7],
    "sampling_params": {"max_new_tokens": 3, "temperature": 0},
    "return_logprob": True,
}


def start_server(folder):
    """The shell waits for a line, so that the cable is in place before the server starts."""
    script = f'read _; ip link set lo up; ip addr add {SERVER}/24 dev far; ip link set far up; "$@"'
    flags = f"--device cpu --enable-deterministic-inference --tp 2 --host {SERVER}".split()
    command = [sys.executable, "-m", "deepseek_det.launch_server", "--model", folder, *flags]
    server = subprocess.Popen(
        ["unshare", "-n", "sh", "-ec", f"echo; {script}", "sh", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    server.stdout.readline()
    for words in (
        "link set lo up",
        f"link add near type veth peer name far netns {server.pid}",
        f"addr add {TRAINER}/24 dev near",
        "link set near up",
    ):
        subprocess.run(["ip", *words.split()], check=True)
    server.stdin.write(b"\n")
    server.stdin.close()
    return server


def main(served, new):
    server = start_server(served)
    client = httpx.Client(base_url=f"http://{SERVER}:30000", timeout=120, trust_env=False)

    def post(route, body):
        return client.post(route, json=body).raise_for_status().json()

    def open_group():
        store = torch.distributed.TCPStore(TRAINER, GROUP_PORT, 3, is_master=True)
        return WeightGroup(store, Membership("g", "gloo", 0, 3), TRAINER, torch.device("cpu"))

    while server.poll() is None:
        with suppress(httpx.HTTPError):
            client.get("/health").raise_for_status()
            break
        time.sleep(0.2)
    before = post("/generate", QUESTION)
    place = {"master_address": TRAINER, "master_port": GROUP_PORT, "rank_offset": 1}
    invitation = place | {"world_size": 3, "group_name": "g", "backend": "gloo"}
    _, group = beside(lambda: post("/init_weights_update_group", invitation), open_group)
    tensors = tensors_of(Path(new))
    beside(
        lambda: post("/update_weights_from_distributed", described(tensors) | {"group_name": "g"}),
        lambda: group.broadcast(list(tensors.values())),
    )
    print(json.dumps([before, post("/generate", QUESTION)]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
