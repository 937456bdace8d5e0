"""The flags, in SGLang's spelling. `resolution.py` fills in those that are left unset."""

import argparse
import json
import re
from collections.abc import Sequence
from types import UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from ..errors import StartupError
from .validation import Invalid, first_refusal, integer, number, shown

Device = Literal["cuda", "cpu"]
Dtype = Literal["bfloat16", "float16", "float32"]
LoadFormat = Literal["auto", "safetensors", "dummy"]
BackendName = Literal["triton", "fa3", "flashinfer", "torch_native"]
ReasoningParser = Literal[
    "auto",
    "none",
    "deepseek-r1",
    "deepseek-v3",
    "deepseek-v4",
    "deepseek-v41",
    "glm45",
    "gpt-oss",
    "kimi_k2",
    "qwen3",
    "qwen3-thinking",
]
ToolCallParser = Literal[
    "auto",
    "none",
    "deepseekv3",
    "deepseekv31",
    "deepseekv32",
    "deepseekv4",
    "deepseekv41",
    "glm",
    "glm45",
    "glm47",
    "gpt-oss",
    "kimi_k2",
    "llama3",
    "qwen",
    "qwen25",
    "qwen3_coder",
]
ORIGIN = r"[A-Za-z][\w+.-]*://[^\s/*]+/?"
PauseMode = Literal["drain", "abort", "retract", "in_place"]

KEYS = ("api_key", "admin_api_key")
ALIASES = {
    "model_path": ("--model",),
    "disable_cuda_graph": ("--disable-decode-cuda-graph",),
    "cuda_graph_max_bs": ("--cuda-graph-max-bs-decode",),
    "tp_size": ("--tp", "--tensor-parallel-size"),
    "dp_size": ("--dp", "--data-parallel-size"),
    "ep_size": ("--ep", "--expert-parallel-size"),
    "dist_init_addr": ("--nccl-init-addr",),
}


def _flag(default: Any, description: str) -> Any:
    return Field(default, description=description)


def _count(least: int, most: int | None = None) -> Any:
    return integer(least, most, exact=True)


class ServerArgs(BaseModel):
    """The flags as they were given. None leaves the choice to `resolve`."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")

    model_path: str = _flag(..., "a folder or a Hugging Face repository")
    tokenizer_path: str | None = _flag(None, "default: the model path")
    revision: str | None = _flag(None, "a branch, tag or commit on the hub")
    load_format: LoadFormat = _flag("auto", "dummy gives seeded random weights")
    json_model_override_args: str = _flag("{}", "a JSON object whose keys replace config.json's")
    skip_tokenizer_init: bool = _flag(False, "take and return token ids only")
    trust_remote_code: bool = _flag(False, "accepted and unused: no checkpoint's code is ever run")
    weight_version: str = _flag("default", "the label that answers report for the first weights")

    enable_deterministic_inference: bool = _flag(
        False, "the same bits for a request, whatever else is served"
    )
    random_seed: Annotated[int | None, _count(0, 2**63 - 1)] = _flag(
        None, "picks the samples of requests without a seed; default: 42 in deterministic mode"
    )
    fresh_seeds: bool = _flag(False, "draw a new --random-seed at each start")
    independent_samples: bool = _flag(
        False, "repeats of a request get new samples even if it has a seed"
    )
    preferred_sampling_params: str | None = _flag(
        None, "a JSON object with the sampling parameters of requests that leave them unset"
    )
    transcript_dir: str | None = _flag(None, "a folder in which the server records its answers")
    enable_return_routed_experts: bool = _flag(False, "let requests ask for each token's experts")
    routed_experts_layers: Literal["moe", "all"] = _flag(
        "all", "all: routed experts have zeros for each dense layer; moe leaves those out"
    )
    default_pause_mode: PauseMode = _flag("abort", "the mode of a pause that names none")
    enable_memory_saver: bool = _flag(False, "a release without tags frees the weights too")

    device: Device | None = _flag(None, "default: cuda if there is one")
    emulate_hopper: bool = _flag(False, "compute an H100's bits on a CPU, slowly")
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = _flag(
        "auto", "of unquantized weights, activations and, but for DeepSeek-V4, the KV cache"
    )
    quantization: Literal["fp8", "mxfp4"] | None = _flag(None, "must be the checkpoint's own")
    kv_cache_dtype: Literal["auto", "bfloat16", "bf16", "fp8_e4m3"] = _flag(
        "auto", "must be what the model and --dtype give the KV cache"
    )
    context_length: Annotated[int | None, _count(2, 2**24)] = _flag(None, "default: the model's")
    attention_backend: BackendName | None = _flag(None, "default: by model, mode and GPU")
    chunked_prefill_size: Annotated[int | None, _count(-1)] = _flag(
        None, "prompt tokens per step; -1 turns chunking off"
    )
    max_total_tokens: Annotated[int | None, _count(2, 2**30)] = _flag(
        None, "slots in the KV pool; default: as many as fit"
    )
    max_running_requests: Annotated[int | None, _count(1, 2**14)] = _flag(
        None, "default: 1024 on a GPU, 64 on a CPU"
    )
    mem_fraction_static: Annotated[float | None, number(0.01, 1)] = _flag(
        None, "the share of memory for weights and KV pool"
    )
    disable_radix_cache: bool = _flag(False, "never reuse a prefix")
    disable_cuda_graph: bool = _flag(False, "launch every kernel of a decode step")
    cuda_graph_max_bs: Annotated[int, _count(1, 4096)] = _flag(512, "tokens in the largest graph")
    disable_overlap_schedule: bool = _flag(False, "finish each step before preparing the next")

    speculative_algorithm: Literal["NGRAM", "EAGLE", "NEXTN", "DSPARK", "STANDALONE"] | None = (
        _flag(None, "where drafts come from; EAGLE, NEXTN and DSPARK are in the checkpoint")
    )
    speculative_draft_model_path: str | None = _flag(None, "STANDALONE's smaller model")
    speculative_draft_model_revision: str | None = _flag(None, "its branch, tag or commit")
    speculative_num_steps: Annotated[int | None, _count(1, 63)] = _flag(
        None, "the most drafts in a step; default: 3, or 11 for NGRAM"
    )
    speculative_num_draft_tokens: Annotated[int | None, _count(2, 64)] = _flag(
        None, "one more than --speculative-num-steps"
    )
    speculative_dspark_block_size: Annotated[int | None, _count(1, 63)] = _flag(
        None, "the most drafts of DSPARK in a step; by default the checkpoint's block"
    )
    speculative_eagle_topk: Annotated[int, _count(1)] = _flag(1, "only 1: drafts form a chain")

    tp_size: Annotated[int, _count(1, 1024)] = _flag(1, "ranks that share the model")
    dp_size: Annotated[int, _count(1, 1024)] = _flag(
        1, "with --enable-dp-attention: groups of ranks, each with its own requests and KV cache"
    )
    enable_dp_attention: bool = _flag(False, "split the --tp-size ranks into --dp-size groups")
    attn_dp_size: Annotated[int, _count(1, 1024)] = _flag(
        1, "short for --dp-size with --enable-dp-attention"
    )
    ep_size: Annotated[int, _count(1, 1024)] = _flag(
        1, "groups of ranks, each with its own routed experts"
    )
    watchdog_timeout: Annotated[float, number(0, 10**9, above=True)] = _flag(
        300.0, "seconds that several ranks may make no progress before the server ends"
    )
    nnodes: Annotated[int, _count(1, 1024)] = _flag(1, "machines that the ranks are spread over")
    node_rank: Annotated[int, _count(0, 1023)] = _flag(0, "this machine's number; 0 serves HTTP")
    dist_init_addr: str | None = _flag(None, "HOST:PORT on machine 0, where the ranks meet")
    base_gpu_id: Annotated[int, _count(0, 1023)] = _flag(0, "the first GPU to use")

    host: str = _flag("127.0.0.1", "the address to listen on")
    port: Annotated[int, _count(0, 65535)] = _flag(30000, "the port to listen on")
    api_key: str | None = Field(
        None,
        description="the Bearer token that all but /health and /metrics then needs",
        repr=False,
    )
    admin_api_key: str | None = Field(
        None,
        description="the Bearer token that routes which change the server then need",
        repr=False,
    )
    allowed_origins: str | None = _flag(None, "the web pages that may call, as http://a,https://b")
    allowed_hosts: str | None = _flag(None, "more names for the server, such as a proxy's, as a,b")
    served_model_name: str | None = _flag(None, "the model's name in the API; default: its path")
    chat_template: str | None = _flag(None, "a Jinja file; default: the tokenizer's template")
    reasoning_parser: ReasoningParser | None = _flag("auto", "how the model marks its reasoning")
    tool_call_parser: ToolCallParser | None = _flag("auto", "how the model writes its tool calls")
    sampling_defaults: Literal["model", "openai"] = _flag(
        "model", "model: chats follow generation_config.json"
    )
    incremental_streaming_output: bool = _flag(
        False, "each event of a /generate stream holds only what is new"
    )
    max_queued_requests: Annotated[int, _count(0)] = _flag(
        65536, "the most requests that may wait behind those that run"
    )
    shutdown_timeout: Annotated[float, number(0, 10**6)] = _flag(
        300.0, "seconds that requests get to finish after SIGTERM"
    )
    enable_metrics: bool = _flag(False, "serve Prometheus metrics at /metrics")
    log_level: Literal["debug", "info", "warning", "error", "critical"] = _flag(
        "info", "the least severe messages to show"
    )
    decode_log_interval: Annotated[int, _count(1)] = _flag(40, "decode steps between log lines")

    def __init__(self, model_path: str, **flags: Any) -> None:
        if unknown := flags.keys() - type(self).model_fields.keys():
            raise StartupError(f"unknown argument {min(unknown)}")
        try:
            super().__init__(model_path=model_path, **flags)
        except ValidationError as error:
            refusal = first_refusal(error)
            given = "" if refusal.field in KEYS else f" {shown(refusal.value)}"
            raise StartupError(f"{option(refusal.field)}{given}: it {refusal.rule}") from None

    def replace(self, **flags: Any) -> Self:
        return type(self)(**dict(self) | flags)

    def without_keys(self) -> Self:
        """Return the flags that may be sent to other processes, and reported."""
        return self.replace(**dict.fromkeys(KEYS))

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model_path

    @field_validator("allowed_origins")
    @classmethod
    def _are_origins(cls, origins: str | None) -> str | None:
        if origins and not all(re.fullmatch(ORIGIN, item.strip()) for item in origins.split(",")):
            raise Invalid("must list origins such as http://localhost:3000, with commas between")
        return origins

    @field_validator("transcript_dir")
    @classmethod
    def _can_be_verified(cls, folder: str | None, info: ValidationInfo) -> str | None:
        if folder == "":
            raise Invalid("must name a folder")
        if folder and not info.data.get("enable_deterministic_inference"):
            raise Invalid("needs --enable-deterministic-inference, or nothing could be verified")
        return folder

    @field_validator("chunked_prefill_size")
    @classmethod
    def _is_not_zero(cls, size: int | None) -> int | None:
        if size == 0:
            raise Invalid("must be a positive size, or -1 to turn chunking off")
        return size

    @field_validator("tool_call_parser")
    @classmethod
    def _suits_the_reasoning(cls, parser: str | None, info: ValidationInfo) -> str | None:
        other = info.data.get("reasoning_parser")
        named = {parser, other} - {None, "auto", "none"}
        if "gpt-oss" in named and len(named) > 1:
            raise Invalid(f"cannot go with --reasoning-parser {other}")
        return parser

    @field_validator("speculative_eagle_topk")
    @classmethod
    def _is_a_chain(cls, branches: int) -> int:
        if branches > 1:
            raise Invalid("asks for a tree of drafts, and only chains are verified; use 1")
        return branches

    @field_validator(*KEYS)
    @classmethod
    def _fits_a_header(cls, key: str | None) -> str | None:
        if key is not None and not re.fullmatch("[!-~]+", key):
            raise Invalid("must be visible ASCII without spaces, and not empty")
        return key

    @field_validator("json_model_override_args", "preferred_sampling_params", mode="before")
    @classmethod
    def _is_an_object(cls, source: object) -> object:
        if isinstance(source, dict):  # as SGLang's Engine takes it
            return json.dumps(source)
        if not isinstance(source, str):
            return source
        try:
            overrides = json.loads(source)
        except (ValueError, RecursionError) as error:
            raise Invalid(f"is not valid JSON: {error}") from None
        if not isinstance(overrides, dict):
            raise Invalid("must be a JSON object")
        return source


class ResolvedArgs(ServerArgs):
    """The flags with every choice made, for one model on one machine."""

    device: Device
    dtype: Dtype
    context_length: int
    attention_backend: BackendName
    chunked_prefill_size: int
    max_running_requests: int
    mem_fraction_static: float

    __init__ = ServerArgs.__init__  # or a type checker would infer another from the fields

    @property
    def uses_own_drafter(self) -> bool:
        """Whether the drafts come from layers of the served model's checkpoint."""
        return self.speculative_algorithm in ("EAGLE", "NEXTN", "DSPARK")

    @property
    def most_drafts(self) -> int:
        """The most tokens that are drafted for one request in one step."""
        return self.speculative_num_steps or 0

    def for_dp_rank(self) -> Self:
        """Return one attention group's flags. As in SGLang, the groups share two limits."""
        chunk = self.chunked_prefill_size
        return self.replace(
            chunked_prefill_size=chunk // self.dp_size if chunk > 0 else chunk,
            max_running_requests=self.max_running_requests // self.dp_size,
        )


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_arguments(
    parser: argparse._ActionsContainer, required: bool = True, names: Sequence[str] = ()
) -> None:
    """Adds the server's flags to a parser: all of them, or those in `names`."""
    for name in names or ServerArgs.model_fields:
        field = ServerArgs.model_fields[name]
        kind: Any = field.annotation
        if get_origin(kind) in (Union, UnionType):
            kind = get_args(kind)[0]
        spellings = (option(name), *ALIASES.get(name, ()))
        if kind is bool:
            parser.add_argument(*spellings, action="store_true", help=field.description)
            continue
        choices = get_args(kind) or None
        parser.add_argument(
            *spellings,
            type=str if choices else kind,
            choices=choices,
            help=field.description,
            required=required and field.is_required(),
            default=None if field.is_required() else field.default,
        )


def from_namespace(namespace: argparse.Namespace) -> ServerArgs:
    return ServerArgs(**{name: getattr(namespace, name) for name in ServerArgs.model_fields})


def parse_args(argv: Sequence[str] | None = None, prog: str | None = None) -> ServerArgs:
    parser = argparse.ArgumentParser(
        prog,
        description="Serve a model over HTTP.",
        epilog="--config FILE reads flags from a YAML file, with a line such as `tp-size: 8` each.",
    )
    add_arguments(parser)
    return from_namespace(parser.parse_args(argv))
