"""The flags, in SGLang's spelling. `resolution.py` fills in those that are left unset."""

import argparse
import json
import math
import re
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, get_args

from .errors import StartupError

DTYPES = ("auto", "bfloat16", "float16", "half", "float32", "float")
LOAD_FORMATS = ("auto", "safetensors", "dummy")
BACKENDS = ("triton", "fa3", "flashinfer", "torch_native")
REASONING_PARSERS = ("deepseek-r1", "deepseek-v3", "qwen3")
LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


def _flag(default: Any, help: str, *aliases: str, **rules: Any) -> Any:
    """`rules` may hold `choices`, the inclusive bounds `least` and `most`, or `secret`."""
    return field(default=default, repr=not rules.get("secret"), metadata={"help": help, "aliases": aliases, **rules})


@dataclass(frozen=True)
class ServerArgs:
    model_path: str = _flag(MISSING, "a folder or a Hugging Face repository", "--model")
    tokenizer_path: str | None = _flag(None, "default: the model path")
    revision: str | None = _flag(None, "a branch, tag or commit on the hub")
    load_format: str = _flag("auto", "dummy gives seeded random weights", choices=LOAD_FORMATS)
    json_model_override_args: str = _flag("{}", "a JSON object whose keys replace those of config.json")
    skip_tokenizer_init: bool = _flag(False, "take and return token ids only")
    trust_remote_code: bool = _flag(False, "accepted and unused: no checkpoint's code is ever run")
    weight_version: str = _flag("default", "the label that answers report for the first weights")

    enable_deterministic_inference: bool = _flag(False, "the same bits for a request, whatever else is served")
    fresh_seeds: bool = _flag(False, "draw a seed for each request that has none, instead of using 42")
    enable_return_routed_experts: bool = _flag(False, "let requests ask which experts each token used")

    device: str | None = _flag(None, "default: cuda if there is one", choices=("cuda", "cpu"))
    dtype: str = _flag("auto", "of weights, activations and the KV cache", choices=DTYPES)
    context_length: int | None = _flag(None, "default: the model's", least=2, most=2**24)
    attention_backend: str | None = _flag(None, "default: by model, mode and GPU", choices=BACKENDS)
    chunked_prefill_size: int | None = _flag(None, "prompt tokens per step; -1 turns chunking off", least=-1)
    max_total_tokens: int | None = _flag(None, "slots in the KV pool; default: as many as fit", least=2, most=2**30)
    max_running_requests: int | None = _flag(None, "default: 1024 on a GPU, 64 on a CPU", least=1, most=2**14)
    mem_fraction_static: float | None = _flag(None, "the share of memory for weights and KV pool", least=0.01, most=1)
    disable_radix_cache: bool = _flag(False, "never reuse a prefix")
    disable_cuda_graph: bool = _flag(False, "launch every kernel of a decode step", "--disable-decode-cuda-graph")
    cuda_graph_max_bs: int = _flag(512, "tokens in the largest graph", "--cuda-graph-max-bs-decode", least=1, most=4096)
    disable_overlap_schedule: bool = _flag(False, "finish each step before preparing the next")

    tp_size: int = _flag(1, "ranks that share the model", "--tp", "--tensor-parallel-size", least=1, most=1024)
    nnodes: int = _flag(1, "machines that the ranks are spread over", least=1, most=1024)
    node_rank: int = _flag(0, "this machine's number; 0 serves HTTP", least=0, most=1023)
    dist_init_addr: str | None = _flag(None, "HOST:PORT on machine 0, where the ranks meet")
    base_gpu_id: int = _flag(0, "the first GPU to use", least=0, most=1023)

    host: str = _flag("127.0.0.1", "the address to listen on")
    port: int = _flag(30000, "the port to listen on", least=0, most=65535)
    api_key: str | None = _flag(None, "the Bearer token that every route but health then needs", secret=True)
    served_model_name: str | None = _flag(None, "the model's name in the API; default: the model path")
    chat_template: str | None = _flag(None, "a Jinja file; default: the tokenizer's template")
    reasoning_parser: str | None = _flag(None, "split reasoning from a chat's answer", choices=REASONING_PARSERS)
    sampling_defaults: str = _flag("model", "model: chats follow generation_config.json", choices=("model", "openai"))
    max_queued_requests: int = _flag(65536, "the most requests that may wait behind those that run", least=0)
    shutdown_timeout: float = _flag(300.0, "seconds that requests get to finish after SIGTERM", least=0, most=10**6)
    enable_metrics: bool = _flag(False, "serve Prometheus metrics at /metrics")
    log_level: str = _flag("info", "the least severe messages to show", choices=LOG_LEVELS)
    decode_log_interval: int = _flag(40, "decode steps between log lines", least=1)

    def __post_init__(self) -> None:
        for item in fields(self):
            value, rules = getattr(self, item.name), item.metadata
            kinds = get_args(item.type) or (item.type,)
            if type(value) not in kinds and not (type(value) is int and float in kinds):
                raise StartupError(f"{option(item.name)} must be of type {kinds[0].__name__}, not {value!r}")
            if value is not None and value not in rules.get("choices", (value,)):
                raise StartupError(f"{option(item.name)} {value}: choose from {', '.join(rules['choices'])}")
            if value is not None and "least" in rules and not rules["least"] <= value <= rules.get("most", math.inf):
                most = f" and at most {rules['most']}" if "most" in rules else ""
                raise StartupError(f"{option(item.name)} {value}: it must be at least {rules['least']}{most}")
        if self.chunked_prefill_size == 0:
            raise StartupError("--chunked-prefill-size 0: give a positive size, or -1 to turn chunking off")
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise StartupError("--api-key must be visible ASCII without spaces, and not empty")
        try:
            overrides = json.loads(self.json_model_override_args)
        except (ValueError, RecursionError) as error:
            raise StartupError(f"--json-model-override-args is not valid JSON: {error}") from error
        if not isinstance(overrides, dict):
            raise StartupError("--json-model-override-args must be a JSON object")


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    for item in fields(ServerArgs):
        names, kind = (option(item.name), *item.metadata["aliases"]), (get_args(item.type) or (item.type,))[0]
        if kind is bool:
            parser.add_argument(*names, action="store_true", help=item.metadata["help"])
        else:
            parser.add_argument(
                *names, type=kind, choices=item.metadata.get("choices"), help=item.metadata["help"],
                required=required and item.default is MISSING,
                default=None if item.default is MISSING else item.default,
            )  # fmt: skip


def from_namespace(namespace: argparse.Namespace) -> ServerArgs:
    return ServerArgs(**{item.name: getattr(namespace, item.name) for item in fields(ServerArgs)})


def parse_args(argv: Sequence[str] | None = None, prog: str | None = None) -> ServerArgs:
    parser = argparse.ArgumentParser(prog, description="Serve a model over HTTP.")
    add_arguments(parser)
    return from_namespace(parser.parse_args(argv))
