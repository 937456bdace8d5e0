"""What each NVIDIA chip can do. Tiles are chosen by these facts, never by a chip's number."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Abilities(NamedTuple):
    name: str
    # Its quickest matrix instruction. Tiles under 64 rows get `mma` on every chip.
    instruction: Literal["mma", "wgmma", "tcgen05"]
    shared_memory: int  # bytes that one block may use
    has_fp8: bool = True
    starts_early: bool = True  # whether a kernel can start while the one before it ends
    least_cuda: int | None = None  # of Triton's ptxas, where an admitted Triton's is too old


# By compute capability. The server admits these, and the tests compile for each.
ABILITIES = {
    80: Abilities("A100", "mma", 166912, has_fp8=False, starts_early=False),
    86: Abilities("A10, RTX 30", "mma", 101376, has_fp8=False, starts_early=False),
    87: Abilities("Jetson Orin", "mma", 166912, has_fp8=False, starts_early=False),
    89: Abilities("L40, RTX 40", "mma", 101376, starts_early=False),
    90: Abilities("H100, H200", "wgmma", 232448),
    100: Abilities("B200", "tcgen05", 232448),
    103: Abilities("B300", "tcgen05", 232448),
    110: Abilities("Jetson Thor", "tcgen05", 232448, least_cuda=13),
    120: Abilities("RTX 50", "mma", 101376),
    121: Abilities("DGX Spark", "mma", 101376),
}


def abilities_of(capability: int) -> Abilities:
    if capability not in ABILITIES:
        known = ", ".join(f"SM{number}" for number in ABILITIES)
        raise ValueError(f"this GPU is SM{capability}, and the kernels are built for {known}")
    return ABILITIES[capability]


@dataclass(frozen=True)
class Chip:
    capability: int
    processors: int
    shared_memory: int

    @property
    def abilities(self) -> Abilities:
        return abilities_of(self.capability)

    @property
    def is_hopper(self) -> bool:
        """The chip that the tiles are tuned on, and whose two instructions round alike."""
        return self.abilities.instruction == "wgmma"

    @property
    def has_two_roundings(self) -> bool:
        """Whether tiles under 64 rows may round unlike taller ones, so that one kind must serve."""
        return self.abilities.instruction == "tcgen05"
