"""The Kubernetes examples agree with the server's flags, routes and timeouts."""

import re

import pytest
import yaml

from deepseek_det.config.launch_flags import sort_flags
from deepseek_det.config.server_args import parse_args
from deepseek_det.distributed.topology import local_ranks, meeting_place
from deepseek_det.server.guard import KEYLESS_PATHS
from deepseek_det.server.worker_node import HEALTH_PATHS
from tests.helpers import ROOT


@pytest.mark.parametrize("name", ["one-machine", "two-machines"])
def test_a_kubernetes_example_suits_the_server(name):
    workload, *_ = yaml.safe_load_all((ROOT / f"examples/kubernetes/{name}.yaml").read_text())
    pod = workload["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {item["name"]: "1" for item in container["env"]}
    command, *words = (
        re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word)
        for word in container["args"]
    )
    flags = sort_flags(["--model-path", *words])
    args = parse_args(flags.argv)
    assert command == "serve" and not flags.refused and not flags.ignored
    assert args.nnodes == workload["spec"]["replicas"] and meeting_place(args)
    assert len(local_ranks(args)) == container["resources"]["limits"]["nvidia.com/gpu"]
    assert container["ports"] == [{"name": "http", "containerPort": args.port}]
    assert pod["terminationGracePeriodSeconds"] > args.shutdown_timeout
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"]["path"] in set(KEYLESS_PATHS) & set(HEALTH_PATHS)
    liveness = container["livenessProbe"]
    assert liveness["periodSeconds"] * liveness["failureThreshold"] > args.watchdog_timeout
