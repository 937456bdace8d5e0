"""A pause that holds running requests, and answers that span two versions of the weights."""

import pytest

from deepseek_det import RequestError
from deepseek_det.engine.messages import Reply
from deepseek_det.generation.generation import Generation, Sample
from deepseek_det.generation.protocol import Sampling
from deepseek_det.generation.request_output import RequestOutput
from tests.engine.driver import Bench, call
from tests.helpers import make_request, random_prompt, small_engine

from .versions import state

GENERATION = Generation(prompt=[], prompt_field="", sampling=Sampling(), rid="")
SAMPLED = {"temperature": 1.0, "return_logprob": True}
ENDLESS = {"max_new_tokens": None, "ignore_eos": True}


@pytest.fixture(scope="module")
def benches(versions):
    """The first is updated by the tests. The others keep the old and the new weights."""
    return [Bench(versions[index].folder, "cpu") for index in (0, 0, 1)]


def interrupted(bench, versions, request, steps, calls, **flags):
    """The request's answer, when the calls come after so many steps."""
    core = bench.core(**flags)
    old = {"model_path": str(versions[0].folder), "weight_version": "old"}
    events = core.step([call(1, "update_weights_from_disk", old), request])
    for _ in range(steps):
        events += core.step([])
    for name, arguments in calls:
        events += core.step([call(1, name, arguments)])
        while core.busy and name != "continue_generation":
            events += core.step([])
    while core.busy:
        events += core.step([])
    output = RequestOutput(Sample(request, GENERATION, ""), 0, None)
    for event in events:
        if isinstance(event, Reply):
            assert event.refusal is None
        else:
            output.apply(event)
    assert core.load(audit=True)["leaked_slots"] == 0
    return output


def update_during(mode, version):
    new = {"model_path": str(version.folder), "weight_version": "new"}
    pause = ("pause_generation", {"mode": mode})
    return [pause, ("update_weights_from_disk", new), ("continue_generation", {})]


@pytest.mark.parametrize("mode", ["retract", "in_place"])
@pytest.mark.parametrize("overlap", [False, True])
def test_each_token_is_that_of_the_version_which_the_answer_names(benches, versions, mode, overlap):
    request = make_request(0, random_prompt(9), 8, **SAMPLED)
    calls = update_during(mode, versions[1])
    flags = {"disable_overlap_schedule": not overlap}
    output = interrupted(benches[0], versions, request, 3, calls, **flags)
    meta = output.weight_versions()
    cut = 3 if overlap else 4
    assert meta["weight_version"] == "new"
    assert meta["weight_versions"] == [
        {"version": "old", "start": 0, "end": cut},
        {"version": "new", "start": cut, "end": 8},
    ]
    rest = make_request(0, request.prompt + output.token_ids[:cut], 8 - cut, **SAMPLED)
    expected = benches[1].alone(request).outputs[:cut] + benches[2].alone(rest).outputs
    assert output.output_logprobs == expected


def test_a_hold_without_an_update_changes_no_bit(benches, versions):
    request = make_request(0, random_prompt(9), 8, **SAMPLED)
    calls = [
        ("pause_generation", {"mode": "in_place"}),
        ("release_memory_occupation", {"tags": ["weights"]}),
        ("resume_memory_occupation", {}),
        ("continue_generation", {}),
    ]
    output = interrupted(benches[0], versions, request, 3, calls)
    assert output.output_logprobs == benches[1].alone(request).outputs
    assert "weight_versions" not in output.weight_versions()


def test_a_prompt_that_was_half_scored_is_scored_again(benches, versions):
    request = make_request(0, random_prompt(40), 2, logprob_start=0, **SAMPLED)
    calls = update_during("retract", versions[1])
    output = interrupted(benches[0], versions, request, 2, calls, chunked_prefill_size=8)
    expected = benches[2].alone(request)
    assert (output.input_logprobs, output.output_logprobs) == (expected.inputs, expected.outputs)


@pytest.mark.parametrize(
    "end", [lambda engine: engine.abort_request("mine"), lambda engine: engine.pause_generation()]
)
def test_the_engine_aborts_by_id_or_by_its_default_pause_mode(versions, end):
    with small_engine(versions[0].folder, default_pause_mode="abort") as engine:
        stream = engine.generate(input_ids=[5], sampling_params=ENDLESS, stream=True, rid="mine-1")
        next(stream)
        with pytest.raises(RequestError, match="rid"):
            engine.abort_request()
        engine.abort_request("other")
        assert state(engine)["running"] == 1
        end(engine)
        assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
