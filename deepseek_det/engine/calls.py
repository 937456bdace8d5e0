"""A record for each thing that the core can be asked to do, besides serving a request.

The fields are already validated, and a control's tag is the name of its route.
"""

from typing import Any

from msgspec import Struct

from ..config.server_args import PauseMode


class Query(Struct, tag=True):
    """The core answers a query at once."""


class GetLoad(Query):
    audit: bool = False  # also count leaked slots, if no request runs. That reads the whole pool.


class FlushCache(Query):
    pass


class SetVocabulary(Query):
    description: str  # as `Tokenizer.describe` gives it


class CompileGrammar(Query):
    grammar: str
    forget: list[str]  # the grammars that no request needs any more


class HashWeights(Query):
    """Without names, the next portion of all tensors is hashed, and the last reply has them all."""

    names: list[str] | None = None


class Control(Struct, kw_only=True):
    """A control keeps its place among the requests."""

    abort_all_requests: bool = False

    @classmethod
    def name(cls) -> str:
        return str(cls.__struct_config__.tag)


class PauseGeneration(Control, tag="pause_generation"):
    drains: bool = True  # whether the earlier requests end first, or else wait too

    @classmethod
    def in_mode(cls, mode: PauseMode) -> "PauseGeneration":
        return cls(drains=mode in ("drain", "abort"), abort_all_requests=mode == "abort")


class ContinueGeneration(Control, tag="continue_generation"):
    pass


class UpdateFromDisk(Control, tag="update_weights_from_disk"):
    model_path: str
    load_format: str | None = None
    weight_version: str | None = None


class UpdateFromTensors(Control, tag="update_weights_from_tensor"):
    named_tensors: Any  # only rank 0 has them
    weight_version: str | None = None
    partial: bool = False


class UpdateFromGroup(Control, tag="update_weights_from_distributed"):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    group_name: str
    weight_version: str | None = None
    partial: bool = False


class JoinGroup(Control, tag="init_weights_update_group"):
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    group_name: str
    backend: str


class LeaveGroup(Control, tag="destroy_weights_update_group"):
    group_name: str


class SetWeightVersion(Control, tag="update_weight_version"):
    new_version: str


class ReleaseMemory(Control, tag="release_memory_occupation"):
    tags: list[str] = []
    discard_weights: bool = False


class ResumeMemory(Control, tag="resume_memory_occupation"):
    tags: list[str] = []


class TracePrompt(Control, tag="trace"):
    input_ids: list[int]
    positions: list[int] = []
    operation: str | None = None


AnyQuery = GetLoad | FlushCache | SetVocabulary | CompileGrammar | HashWeights
AnyControl = (
    PauseGeneration
    | ContinueGeneration
    | UpdateFromDisk
    | UpdateFromTensors
    | UpdateFromGroup
    | JoinGroup
    | LeaveGroup
    | SetWeightVersion
    | ReleaseMemory
    | ResumeMemory
    | TracePrompt
)
