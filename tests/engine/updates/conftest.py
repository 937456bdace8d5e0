import pytest

from tests.helpers import small_engine

from .versions import Version, answers, other_checkpoint


@pytest.fixture(scope="module")
def versions(checkpoint, tmp_path_factory):
    """Two checkpoints of one model, and what a fresh engine answers with each."""
    found = []
    for folder in (
        checkpoint("v3"),
        other_checkpoint(checkpoint("v3"), tmp_path_factory.mktemp("new")),
    ):
        with small_engine(folder) as engine:
            found.append(Version(folder, answers(engine)))
    assert found[0].answers != found[1].answers
    return found


@pytest.fixture
def engine(versions):
    with small_engine(versions[0].folder, weight_version="old") as engine:
        yield engine
