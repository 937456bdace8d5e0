"""The arguments of the controls that the HTTP routes and the `Engine` check alike."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..config.server_args import PauseMode
from ..config.validation import Invalid, integer, number, text
from ..generation.protocol import ALWAYS_OFF, Body, listing
from ..tracing import records

LONGEST_NAME = 4096
MOST_TENSORS = 2**18
MOST_RANKS = 2**16
LONGEST_FLUSH_WAIT = 3600
DEFAULT_GROUP = "weight_update_group"


def _without_torch(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _from_digits(port: object) -> object:
    """AReaL sends a string."""
    is_number = isinstance(port, str) and port.isascii() and port.isdigit() and len(port) < 6
    return int(str(port)) if is_number else port


def _bare_host(address: str) -> str:
    host = address.removeprefix("[").removesuffix("]")
    if not host or not host.isprintable():
        raise Invalid("must be a host name or an IP address")
    return host


Name = Annotated[str, text(LONGEST_NAME)]
_GroupName = Annotated[str, text(LONGEST_NAME, empty=False)]
_Dtype = Annotated[
    Literal[
        "bfloat16",
        "float16",
        "float32",
        "float64",
        "float8_e4m3fn",
        "float8_e8m0fnu",
        "int8",
        "uint8",
        "int32",
        "int64",
    ],
    BeforeValidator(_without_torch),
]
_Shape = Annotated[list[Annotated[int, integer(1, 2**31)]], listing("sizes", most=8)]
_Tag = Literal["kv_cache", "weights", "cuda_graph"]
_AlwaysFlushed = Annotated[bool, Field(exclude=True)]  # as old keys would spoil new answers


class PauseRequest(Body):
    mode: PauseMode | None = None


class MemoryRequest(Body):
    tags: Annotated[list[_Tag], listing("tags", most=16)] = Field(default_factory=list)


class ReleaseRequest(MemoryRequest):
    discard_weights: bool = False

    @model_validator(mode="after")
    def _releases_what_it_discards(self) -> Self:
        if self.discard_weights and "weights" not in self.tags:
            raise Invalid('needs "weights" among the tags', "discard_weights")
        return self


class WeightVersionRequest(Body):
    new_version: Name
    abort_all_requests: bool = True


class GroupRequest(Body):
    group_name: _GroupName = DEFAULT_GROUP


class JoinGroupRequest(GroupRequest):
    master_address: Annotated[Name, AfterValidator(_bare_host)]
    master_port: Annotated[int, integer(1, 65535), BeforeValidator(_from_digits)]
    rank_offset: Annotated[int, integer(1, MOST_RANKS)]  # 0 is the trainer
    world_size: Annotated[int, integer(2, MOST_RANKS)]
    backend: Literal["nccl", "gloo"] = "nccl"


class DistributedUpdateRequest(GroupRequest):
    names: Annotated[list[Name], listing("names", least=1, most=MOST_TENSORS)]
    dtypes: Annotated[list[_Dtype], listing("dtypes", most=MOST_TENSORS)]
    shapes: Annotated[list[_Shape], listing("shapes", most=MOST_TENSORS)]
    weight_version: Name | None = None
    abort_all_requests: bool = False
    partial: bool = False
    flush_cache: _AlwaysFlushed = True

    @model_validator(mode="after")
    def _has_an_entry_per_name(self) -> Self:
        if not len(self.names) == len(self.dtypes) == len(self.shapes):
            raise Invalid("must be as many as dtypes and shapes", "names")
        return self


def _is_a_path(path: str) -> str:
    if not path or not path.isprintable():
        raise Invalid("must be a folder or a Hugging Face repository")
    return path


class UpdateWeightsRequest(Body):
    always_off = [*ALWAYS_OFF, "is_async", "keep_pause", "recapture_cuda_graph", "token_step"]

    model_path: Annotated[Name, AfterValidator(_is_a_path)]
    load_format: Name | None = None
    weight_version: Name | None = None
    abort_all_requests: bool = False
    flush_cache: _AlwaysFlushed = True


class TensorUpdateOptions(Body):
    weight_version: Name | None = None
    abort_all_requests: bool = False
    partial: bool = False


_Index = Annotated[int, integer(0, 2**31, exact=True)]


class TraceRequest(Body):
    input_ids: Annotated[list[_Index], listing("token ids", least=1, most=records.MOST_TOKENS)]
    positions: Annotated[list[_Index], listing("positions", most=records.MOST_POSITIONS)] = []
    operation: Name | None = None


class DigestsRequest(Body):
    names: Annotated[list[Name], listing("names", most=records.MOST_TENSORS)]


class FlushQuery(Body):
    timeout: Annotated[float, number(0, LONGEST_FLUSH_WAIT)] = 0.0
