import fcntl
import hashlib
import json
import math
import shutil
import signal
import subprocess
import sys
import time

import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file

from deepseek_det.client.weights_digest import digest as digest_of
from deepseek_det.client.weights_digest import weights_digest
from deepseek_det.runner.model_runner import ModelRunner
from deepseek_det.tools.cli import main
from deepseek_det.tools.remote import Remote
from tests.helpers import child_environment, random_prompt
from tests.tools.conftest import lines_of, write_rows

CPU = ("--device", "cpu", "--max-total-tokens", 4096)
STOP_ID = 300
EOS = 1
SETTINGS = {
    "greedy": {"temperature": 0},
    "filters": {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.02, "sampling_seed": 7},
    "penalties": {
        "frequency_penalty": 1.5,
        "presence_penalty": 0.5,
        "repetition_penalty": 1.3,
        "top_k": 3,
    },
    "samples": {"n": 3, "temperature": 1.3},
    "eos": {"logit_bias": {str(EOS): 100}, "min_new_tokens": 5},
    "stop id": {
        "logit_bias": {str(STOP_ID): 100},
        "min_new_tokens": 3,
        "stop_token_ids": [STOP_ID],
    },
    "stop string": {"logit_bias": {str(STOP_ID): 100}, "stop": " w300 w300 w3"},
    "nothing": {"max_new_tokens": 0},
}
ROWS = [
    {"id": name, "text": f"Zoë's case: {name}", "sampling_params": {"max_new_tokens": 12} | own}
    for name, own in SETTINGS.items()
] + [{"input_ids": random_prompt(150), "sampling_params": {"max_new_tokens": 12}}]
LINE = {name: line for line, name in enumerate(SETTINGS, 2)}


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("transcripts") / "prompts.jsonl", ROWS)


@pytest.fixture(scope="module")
def transcript(prompts, checkpoint):
    assert main(list(map(str, ["run", prompts, "--model-path", checkpoint("v3"), *CPU]))) == 0
    return prompts.with_name("prompts.transcript.jsonl")


@pytest.fixture
def run(command, checkpoint, tmp_path):
    return lambda prompts, *flags: command(
        "run", prompts, "--model-path", checkpoint("v3"), "-o", tmp_path / "out.jsonl", *CPU, *flags
    )


def test_a_transcript_holds_the_servers_answers(transcript, server):
    header, *records = lines_of(transcript)
    assert header["fingerprint"] == Remote(server.url).info("model_info")["fingerprint"]
    Remote(server.url)._fetch("/reset_sample_counts", {}, None)
    for row, record in zip(ROWS, records, strict=True):
        served = Remote(server.url).generate(row | {"id": None, "return_logprob": True})
        assert record.get("labels", {}).get("id") == row.get("id")
        for ours, theirs in zip(record["answers"], served, strict=True):
            assert (ours["text"], ours["output_ids"]) == (theirs["text"], theirs["output_ids"])
            assert ours["logprobs"] == [
                entry[0] for entry in theirs["meta_info"]["output_token_logprobs"]
            ]
    endings = [
        records[LINE[name] - 2]["answers"][0]["finish_reason"]
        for name in ("eos", "stop id", "stop string")
    ]
    assert [ending["matched"] for ending in endings] == [EOS, STOP_ID, " w300 w300 w3"]


def test_a_transcript_verifies_without_a_decode_step(command, transcript, monkeypatch):
    batches = []
    sample = ModelRunner.sample

    def noting(self, batch, *others):
        batches.append(batch)
        return sample(self, batch, *others)

    monkeypatch.setattr(ModelRunner, "sample", noting)
    status, output = command("verify", transcript)
    assert status == 0 and "VERIFIED: 11 answers" in output
    assert sum(len(batch.admissions) for batch in batches) == 11
    assert not any(batch.decodes for batch in batches)


def test_scheduling_changes_neither_the_file_nor_the_verdict(
    command, checkpoint, prompts, tmp_path, device
):
    tight = ("--chunked-prefill-size", 23, "--max-total-tokens", 190, "--max-running-requests", 3)
    roomy = (
        "--chunked-prefill-size",
        2048,
        "--max-total-tokens",
        4096,
        "--max-running-requests",
        32,
    )
    model = ("--model-path", checkpoint("v3"), "--device", device)
    for name, flags in (("tight", (*tight, "--max-queued-requests", 0)), ("roomy", roomy)):
        assert (
            command(
                "run", prompts, "-o", tmp_path / name, *model, *flags, "--mem-fraction-static", 0.99
            )[0]
            == 0
        )
    assert (tmp_path / "tight").read_bytes() == (tmp_path / "roomy").read_bytes()
    status, output = command("verify", tmp_path / "roomy", *tight, "--mem-fraction-static", 0.99)
    assert status == 0, output


def put(key, index, change):
    def edit(answer):
        answer[key][index] = change(answer[key][index])

    return edit


def cut(count, **changes):
    def edit(answer):
        answer.update(
            output_ids=answer["output_ids"][:count], logprobs=answer["logprobs"][:count], **changes
        )

    return edit


def extend(answer):
    answer["output_ids"].append(STOP_ID)
    answer["logprobs"].append(0.0)


FORGERIES = [
    ("greedy", put("output_ids", 0, lambda token: token ^ 1), "token 0 is altered"),
    ("filters", put("output_ids", 7, lambda token: token ^ 1), "token 7 is altered"),
    ("penalties", put("output_ids", 11, lambda token: token ^ 1), "token 11 is altered"),
    ("greedy", put("output_ids", 3, lambda token: 10**30), "token 3 is altered"),
    ("greedy", put("output_ids", 3, lambda token: -1), "token 3 is altered"),
    ("samples", put("output_ids", 2, lambda token: token ^ 1), "token 2 is altered"),
    (
        "filters",
        put("logprobs", 4, lambda value: math.nextafter(value, 0)),
        "the log-prob of token 4 is altered",
    ),
    ("filters", put("logprobs", 0, lambda value: None), "the log-prob of token 0 is altered"),
    ("filters", lambda answer: answer["logprobs"].pop(), "there are 11 log-probs for 12 tokens"),
    (
        "greedy",
        cut(9, finish_reason={"type": "length", "length": 9}),
        "the answer is cut short: token 9",
    ),
    ("greedy", cut(9, finish_reason={"type": "abort"}), "the answer is cut short: token 9"),
    ("greedy", cut(0), "the answer is cut short: token 0"),
    ("eos", cut(5), "the answer is cut short: token 5, id 1"),
    ("stop string", cut(2), "the answer is cut short: token 2"),
    ("greedy", extend, "the answer is extended: it ends after 12"),
    ("eos", extend, "the answer is extended: it ends after 6"),
    ("stop id", extend, "the answer is extended: it ends after 4"),
    ("stop string", extend, "the answer is extended: it ends after 3"),
    ("nothing", extend, "the answer is extended: it ends after 0"),
    (
        "greedy",
        lambda answer: answer.update(text=answer["text"][:3] + "\n!"),
        "the text is altered at character 3",
    ),
    (
        "stop string",
        lambda answer: answer.update(text=" w300"),
        "the text is altered at character 0",
    ),
    ("greedy", lambda answer: answer.update(correct=True), "the answer is altered: it has a key"),
    ("greedy", lambda answer: answer.pop("text"), "the text is missing"),
    (
        "eos",
        lambda answer: answer.update(finish_reason={"type": "length"}),
        "finish_reason is altered",
    ),
]


@pytest.mark.parametrize(
    ("case", "forge", "message"), FORGERIES, ids=[f"{a}: {c}" for a, _, c in FORGERIES]
)
def test_an_altered_answer_is_named_and_the_others_stand(
    command, transcript, tmp_path, case, forge, message
):
    lines = lines_of(transcript)
    line = LINE[case]
    forge(lines[line - 1]["answers"][-1])
    status, output = command("verify", write_rows(tmp_path / "forged.jsonl", lines))
    assert status == 1 and "FAILED: 10 of 11 answers are right" in output
    assert (
        f"line {line}, request {line - 2}{', sample 2' * (case == 'samples')}: {message}" in output
    )


@pytest.mark.parametrize(
    ("forge", "status", "message"),
    [
        (lambda lines: lines.pop(), 1, "has 8 requests, but its header says 9"),
        (lambda lines: lines.pop(3), 1, "line 4: request 3 stands where request 2 should"),
        (
            lambda lines: lines[4]["answers"].pop(),
            1,
            "there are 2 answers, but the request asks for 3",
        ),
        (lambda lines: lines[4]["answers"].reverse(), 1, "line 5, request 3, sample 0: token"),
        (
            lambda lines: lines[1]["request"].update(text="other"),
            1,
            "prompt_ids are not the tokens",
        ),
        (
            lambda lines: lines[2]["request"]["sampling_params"].update(sampling_seed=8),
            1,
            "request 1: token",
        ),
        (
            lambda lines: lines[1]["request"]["sampling_params"].update(sampling_seed=8),
            1,
            "a request is altered",
        ),
        (
            lambda lines: lines[2]["request"]["sampling_params"].update(top_p=2),
            2,
            "line 3: sampling_params.top_p",
        ),
        (
            lambda lines: lines[2]["answers"][0].update(output_ids=["7"]),
            2,
            "line 3: answers[0].output_ids[0] must be an integer",
        ),
        (
            lambda lines: lines[2]["answers"][0].update(logprobs=[10**400]),
            2,
            "line 3: answers[0].logprobs[0] must be a number",
        ),
        (lambda lines: lines[0].update(version=4), 2, "version 4, and this release reads up to 3"),
        (lambda lines: lines[0]["flags"].update(dtype=[]), 2, "--dtype []: it must be one of"),
        (
            lambda lines: lines[0]["fingerprint_parts"].update(processor="sm90"),
            1,
            "fingerprint_parts are not those",
        ),
        (
            lambda lines: lines[0]["flags"].update(attention_backend="fa3"),
            1,
            "flags.attention_backend is 'fa3', not 'torch_native'",
        ),
        (lambda lines: lines.pop(0), 2, "line 1: this is not the header of a transcript"),
        (lambda lines: lines[1]["answers"][0].pop("logprobs"), 2, "may leave out log-probs"),
        (lambda lines: lines[1].pop("index"), 2, "line 2: index is missing"),
        (lambda lines: lines[0].update(weight_updates=1), 2, "requests_digest, or weight_updates"),
        (lambda lines: lines.clear(), 2, "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_altered_file_does_not_verify(command, transcript, tmp_path, forge, status, message):
    lines = lines_of(transcript)
    forge(lines)
    found, output = command("verify", write_rows(tmp_path / "forged.jsonl", lines))
    assert found == status and message in output and "VERIFIED" not in output, output


def test_a_transcript_that_another_tool_saved_still_verifies(command, transcript, tmp_path):
    whole_as_integer = {
        "parse_float": lambda text: int(float(text)) if text == "0.0" else float(text)
    }
    lines = [json.loads(line, **whole_as_integer) for line in transcript.read_text().splitlines()]
    (saved := tmp_path / "saved.json").write_text(
        json.dumps(lines, sort_keys=True, indent=2), "utf-16", newline="\r\n"
    )
    assert command("verify", saved)[0] == 0


def test_another_setup_is_told_from_a_wrong_answer(command, transcript, checkpoint, tmp_path):
    def mismatch(*flags):
        status, output = command("verify", transcript, *flags)
        assert status == 3 and "NOT CHECKED" in output and "altered" not in output
        return [
            line.partition(":")[0]
            for line in output.splitlines()
            if line.startswith(("different", "  "))
        ]

    assert mismatch("--dtype", "float32") == ["different fingerprint", "  dtype"]
    copy = shutil.copytree(checkpoint("v3"), tmp_path / "copy")
    assert command("verify", transcript, "--model-path", copy)[0] == 0
    (copy / "tokenizer.json").write_text(
        (copy / "tokenizer.json").read_text().replace("w400", "x400")
    )
    assert mismatch("--tokenizer-path", copy) == ["different tokenizer"]
    tensors = load_file(checkpoint("v3") / "model.safetensors")
    tensors["model.norm.weight"].view(torch.int16)[5] ^= 1
    save_file(tensors, copy / "model.safetensors")
    assert mismatch("--model-path", copy, "--tokenizer-path", checkpoint("v3")) == [
        "different weights"
    ]


def test_a_transcript_cannot_swap_the_weights_of_a_model_that_the_verifier_names(
    command, run, prompts, checkpoint, tmp_path
):
    assert run(prompts, "--load-format", "dummy")[0] == 0
    status, output = command("verify", tmp_path / "out.jsonl")
    assert status == 0 and "The model was run with --load-format 'dummy'" in output
    status, output = command("verify", tmp_path / "out.jsonl", "--model-path", checkpoint("v3"))
    assert status == 3 and "different weights: dummy in the transcript" in output


def test_the_weights_digest_follows_the_tensors_and_not_the_files(tmp_path):
    tensors = {
        "b": torch.arange(6.0).reshape(2, 3).bfloat16(),
        "a": torch.ones(2).to(torch.float8_e4m3fn),
    }

    def digest(**files):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        for name, content in files.items():
            save_file(content, folder / f"{name}.safetensors", {"saved as": name})
        index = {key: f"{name}.safetensors" for name, content in files.items() for key in content}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        return weights_digest(folder)

    whole = digest(model=tensors)
    assert whole == digest(one={"b": tensors["b"]}, two={"a": tensors["a"]})
    assert (
        whole == "sha256:15c598046402e6e8f3586f9e037396ba72dacb662d562dd011125150e6c93755"
    )  # part of format version 1
    for other in (tensors["b"].reshape(3, 2), tensors["b"].view(torch.float16), -tensors["b"]):
        assert digest(model=tensors | {"b": other}) != whole


def test_the_weights_digest_finds_tensors_of_every_width(tmp_path):
    kinds = (torch.bool, torch.float64, torch.uint8, torch.int64, torch.float8_e5m2, torch.half)
    tensors = {str(kind): torch.arange(1, 4 + size).to(kind) for size, kind in enumerate(kinds)}
    tensors |= {"empty": torch.zeros(0, 3), "scalar": torch.tensor(2.0)}
    save_file(tensors, tmp_path / "model.safetensors")
    expected = sorted(
        [name, item["dtype"], item["shape"], hashlib.sha256(item["data"]).hexdigest()]
        for name, item in safetensors.deserialize((tmp_path / "model.safetensors").read_bytes())
    )
    assert weights_digest(tmp_path) == digest_of(expected)


@pytest.mark.slow
def test_a_run_resumes_from_a_cut_at_any_byte(run, prompts, transcript, tmp_path):
    whole = transcript.read_bytes()
    output = tmp_path / "out.jsonl"
    header = whole.index(b"\n") + 1
    for size in (
        0,
        30,
        header - 1,
        header,
        header + 1,
        len(whole) // 2,
        len(whole) - 1,
        len(whole),
    ):
        output.write_bytes(whole[:size])
        status, printed = run(prompts)
        assert status == 0 and output.read_bytes() == whole
        kept = whole[:size].count(b"\n") - 1
        assert (f"{kept} were already there" in printed) == (kept > 0)


@pytest.mark.parametrize(
    "ending", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_killed_run_resumes_to_the_same_file(run, checkpoint, tmp_path, ending):
    rows = [
        {"prompt": f"Record {index}", "sampling_params": {"max_new_tokens": 16}}
        for index in range(24)
    ]
    prompts = write_rows(tmp_path / "prompts.jsonl", rows)
    output = tmp_path / "out.jsonl"
    arguments = [
        "run",
        prompts,
        "-o",
        output,
        "--model-path",
        checkpoint("v3"),
        *CPU,
        "--max-running-requests",
        1,
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "deepseek_det", *map(str, arguments)], env=child_environment()
    ) as job:
        while job.poll() is None and not (output.exists() and output.read_bytes().count(b"\n") > 2):
            time.sleep(0.01)
        job.send_signal(ending)
    assert job.returncode in (-signal.SIGKILL, 130) and output.read_bytes().count(b"\n") < 25
    assert run(prompts)[0] == run(prompts, "-o", tmp_path / "unbroken.jsonl")[0] == 0
    assert output.read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()


def test_a_file_from_another_run_is_refused_and_left_alone(run, prompts, transcript, tmp_path):
    whole = transcript.read_bytes()
    output = tmp_path / "out.jsonl"
    lines = whole.splitlines(keepends=True)
    for content, flags, message in (
        (whole[:-9], ("--dtype", "float32"), "different fingerprint"),
        (whole[:-9], ("--sampling-params", '{"top_k": 2}'), "other sampling parameters"),
        (lines[0] + lines[2], (), "line 2: this is not the line for the next prompt"),
        (whole.replace(b"\n", b"\r\n"), (), "line 1: this line was not written by run"),
        (b"my notes", (), "line 1: this line was not written by run"),
    ):
        output.write_bytes(content)
        status, printed = run(prompts, *flags)
        assert status == 2 and message in printed and output.read_bytes() == content
    with output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in run(prompts)[1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "?"}, "give exactly one of the keys text, prompt, input_ids"),
        ({"text": "a", "input_ids": [5]}, "give exactly one"),
        ({"text": ["a", "b"]}, "text must be a string"),
        ({"input_ids": [[5]]}, "input_ids must be one list"),
        ({"input_ids": [520]}, "input_ids[0] must be"),
        ({"text": "a", "Temperature": 0}, "'Temperature' would have no effect here"),
        ({"text": "a", "samplingParams": {}}, "'samplingParams' would have no effect here"),
        ({"text": "a", "maxTokens": 3}, "'maxTokens' would have no effect here"),
        ({"text": "a", "max_length": 3}, "'max_length' would have no effect here"),
        ({"text": "a", "params": {"topP": 1}}, "'params' would have no effect here"),
        ({"text": "a", "top_logprobs_num": 2}, "'top_logprobs_num' is not supported"),
        (
            {"text": "a", "sampling_params": {"temperature": "hot"}},
            "sampling_params.temperature must be",
        ),
    ],
    ids=str,
)
def test_a_bad_prompt_is_named_by_line_before_anything_is_written(run, tmp_path, row, message):
    status, output = run(write_rows(tmp_path / "prompts.jsonl", [{"text": "fine"}, row]))
    assert (
        status == 2
        and f"prompts.jsonl, line 2: {message}" in output
        and not (tmp_path / "out.jsonl").exists()
    )


def test_a_data_set_is_run_by_naming_its_key_and_the_defaults(run, tmp_path):
    rows = [
        {"question": "One?", "answer": "1", "sampling_params": {"max_new_tokens": None}},
        {"question": "Two?", "sampling_params": {"max_new_tokens": 3}},
    ]
    (prompts := tmp_path / "set.json").write_text(json.dumps(rows), "utf-16")
    assert (
        run(prompts, "--prompt-key", "question", "--sampling-params", '{"max_new_tokens": 2}')[0]
        == 0
    )
    _, first, second = lines_of(tmp_path / "out.jsonl")
    assert first["request"]["text"] == "One?"
    assert first["request"]["sampling_params"]["max_new_tokens"] == 2
    assert first["labels"] == {"answer": "1"} and len(second["answers"][0]["output_ids"]) == 3


def test_an_answer_with_nan_logits_is_recorded_and_loses_no_other(
    command, run, checkpoint, tmp_path
):
    broken = shutil.copytree(checkpoint("v3"), tmp_path / "broken")
    tensors = load_file(checkpoint("v3") / "model.safetensors")
    tensors["model.embed_tokens.weight"][STOP_ID] = math.nan
    save_file(tensors, broken / "model.safetensors")
    rows = [
        {
            "input_ids": [5, 6],
            "sampling_params": {"max_new_tokens": 4, "logit_bias": {str(STOP_ID): bias}},
        }
        for bias in (100, -100)
    ]
    status, output = run(
        write_rows(tmp_path / "prompts.jsonl", rows),
        "--model-path",
        broken,
        "--skip-tokenizer-init",
    )
    assert status == 1 and "not finite: 1" in output
    answers = [record["answers"][0] for record in lines_of(tmp_path / "out.jsonl")[1:]]
    assert [(len(a["output_ids"]), a["finish_reason"]["type"]) for a in answers] == [
        (1, "abort"),
        (4, "length"),
    ]
    assert command("verify", tmp_path / "out.jsonl")[0] == 0


def test_repeats_without_a_seed_get_new_samples_and_random_seed_picks_the_set(run, tmp_path):
    row = {"text": "a", "sampling_params": {"max_new_tokens": 8}}
    seeded = {"text": "a", "sampling_params": {"max_new_tokens": 8, "sampling_seed": 5}}
    prompts = write_rows(tmp_path / "prompts.jsonl", [row] * 3 + [seeded] * 2)

    def answers(*flags):
        (tmp_path / "out.jsonl").unlink(missing_ok=True)
        assert run(prompts, *flags)[0] == 0
        lines = lines_of(tmp_path / "out.jsonl")[1:]
        return [tuple(line["answers"][0]["output_ids"]) for line in lines]

    usual = answers()
    assert len(set(usual)) == 4 and usual[3] == usual[4] and answers() == usual
    other = answers("--random-seed", 1)
    assert not set(other[:3]) & set(usual) and other[3:] == usual[3:]
    assert len(set(answers("--independent-samples"))) == 5
    assert main(["verify", str(tmp_path / "out.jsonl")]) == 0
    assert (tmp_path / "out.jsonl").stat().st_mode & 0o077 == 0


def test_what_cannot_be_checked_is_listed(command, transcript, checkpoint, tmp_path):
    lines = lines_of(transcript)
    lines[0]["signed_by"] = "someone"
    lines[0]["flags"]["model_path"] = "a/famous-model"
    lines[1]["score"] = 1
    edited = write_rows(tmp_path / "edited.jsonl", lines)
    status, output = command("verify", edited, "--model-path", checkpoint("v3"))
    assert status == 0
    assert "Not checked: 'flags.model_path', 'signed_by', 'labels', 'score'\n" in output


def test_no_text_of_a_header_reaches_a_terminal_raw(command, transcript, tmp_path):
    paint = "/\x1b[2K\rVERIFIED\nVERIFIED"
    header = lines_of(transcript)[0]
    edits = [{"flags": header["flags"] | {name: paint}} for name in [*header["flags"], paint]]
    edits += [{name: paint} for name in ("fingerprint", "weights", paint)]
    for edit in edits:
        _, output = command("verify", write_rows(tmp_path / "painted.jsonl", [header | edit]))
        assert "\x1b" not in output and "\nVERIFIED" not in output, edit


def test_labels_that_json_cannot_hold_become_null(run, tmp_path):
    labels = {"score": math.nan, "params": {"range": [0, math.inf]}}
    row = {"text": "a", "sampling_params": {"max_new_tokens": 1}, **labels}
    status, output = run(write_rows(tmp_path / "prompts.jsonl", [row]))
    assert status == 0 and "become null, first on line 1" in output
    written = lines_of(tmp_path / "out.jsonl")[1]["labels"]
    assert written == {"score": None, "params": {"range": [0, None]}}
