"""The releases of other libraries that the tests have run on."""

import importlib.metadata
from collections.abc import Iterable
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version


class Tested(NamedTuple):
    distribution: str
    releases: str


# The keys are those of `Hardware.libraries`. pyproject.toml must allow all these releases.
TESTED = {
    "torch": Tested("torch", ">=2.11,<2.15"),
    "transformers": Tested("transformers", ">=5.6,<5.28"),
    "triton": Tested("triton", "==3.6.*"),
    "fa3": Tested("sglang-kernel", "==0.4.2.post2"),
    "flashinfer": Tested("flashinfer-python", "==0.6.11.*"),
}


def untested_libraries(names: Iterable[str]) -> list[str]:
    """Return a notice for each named library that is installed in an untested release."""
    notices = []
    for distribution, releases in (TESTED[name] for name in names if name in TESTED):
        try:
            version = importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
        if not SpecifierSet(releases).contains(Version(version).public, prereleases=True):
            notices.append(
                f"{distribution} {version} has not been tested with deepseek-det; "
                f"{distribution}{releases} has"
            )
    return notices
