import hashlib
import importlib.util
import json
import re

import pytest

from deepseek_det.errors import InputError
from tests.helpers import ROOT, running_server
from tests.tools.conftest import stub_server, write_rows

_spec = importlib.util.spec_from_file_location(
    "bench_gsm8k", ROOT / "benchmark/gsm8k/bench_gsm8k.py"
)
gsm8k = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(gsm8k)

PROBLEMS = [
    {
        "question": "Ana has 3 pears and picks 4 more. How many has she?",
        "answer": "3 + 4 = 7\n#### 7",
    },
    {
        "question": "A crate holds 600 nails. How many are in 2 crates?",
        "answer": "600 * 2 = 1200\n#### 1,200",
    },
    {
        "question": "Bo reads 5 pages a day for 6 days. How many pages is that?",
        "answer": "5 * 6 = 30\n#### 30",
    },
    {
        "question": "Zoë shares 18 figs among 3 friends. How many does each get?",
        "answer": "18 / 3 = 6\n#### 6",
    },
]


@pytest.fixture
def bench(tmp_path, capsys):
    """bench(url, *flags): the result lines by name."""

    def call(url, *flags, data=None):
        data = data or write_rows(tmp_path / "problems.jsonl", PROBLEMS)
        common = [
            "--host",
            url,
            "--data-path",
            data,
            "--num-shots",
            1,
            "--result-file",
            tmp_path / "result.jsonl",
        ]
        gsm8k.main(list(map(str, [*common, *flags])))
        return dict(line.split(": ") for line in capsys.readouterr().out.splitlines())

    return call


def answering(replies, bodies):
    def respond(route, body, headers):
        bodies.append(body)
        asked = body["text"].rpartition("Question: ")[2]
        text = next(
            reply
            for problem, reply in zip(PROBLEMS, replies, strict=True)
            if problem["question"] in asked
        )
        return 200, {
            "text": text,
            "meta_info": {"completion_tokens": 10, "finish_reason": {"type": "stop"}},
        }

    return stub_server(respond)


def test_the_prompt_the_scoring_and_the_results_are_sglangs(bench, tmp_path):
    bodies = []
    with answering([" 3 + 4 is 7.", " $1,200", " 31", " no idea"], bodies) as url:
        lines = bench(url, "--parallel", 1, "--raw-result-file", tmp_path / "raw.jsonl")
    assert list(lines) == ["Accuracy", "Invalid", "Latency", "Output throughput", "Output digest"]
    assert (lines["Accuracy"], lines["Invalid"]) == ("0.500", "0.250")
    assert re.fullmatch(r"\d+\.\d{3} s", lines["Latency"]) and lines["Output throughput"].endswith(
        " token/s"
    )
    shot = (
        "Question: Ana has 3 pears and picks 4 more. How many has she?\nAnswer: "
        "3 + 4 = 7\n#### 7\n\n"
    )
    assert len(bodies) == 5 and bodies[0] == {
        "text": shot,
        "sampling_params": {"max_new_tokens": 0},
    }
    assert (
        bodies[2]["text"]
        == f"{shot}Question: A crate holds 600 nails. How many are in 2 crates?\nAnswer:"
    )
    assert bodies[2]["sampling_params"] == {
        "max_new_tokens": 512,
        "temperature": 0,
        "top_p": 1,
        "stop": ["Question", "Assistant:", "<|separator|>"],
    }
    assert json.loads((tmp_path / "result.jsonl").read_text())["accuracy"] == 0.5
    raw = map(json.loads, (tmp_path / "raw.jsonl").read_text().splitlines())
    assert [row["correct"] for row in raw] == [True, True, False, False]


def test_the_digest_follows_every_character_of_every_output(bench):
    digests = set()
    for replies in (
        ["7", "8", "9", ""],
        ["7", "8", "9", " "],
        ["8", "7", "9", ""],
        ["78", "", "9", ""],
    ):
        with answering(replies, []) as url:
            digests.add(bench(url)["Output digest"])
    assert len(digests) == 4


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("1 or 2,500.", "2500"),
        ("-3", "3"),
        ("2.5", "5"),
        ("1.05", None),
        ("4.00", "0"),
        ("none", None),
        ("٣", None),
    ],
)
def test_the_answer_is_the_last_run_of_digits(text, number):
    assert gsm8k.final_number(text) == number


@pytest.mark.slow
def test_the_digest_is_the_same_at_any_parallelism_and_for_any_encoding(bench, server, tmp_path):
    (saved := tmp_path / "saved.json").write_text(
        json.dumps(PROBLEMS, ensure_ascii=False, indent=1), "utf-16"
    )
    alone = bench(server.url, "--max-new-tokens", 12, "--parallel", 1)
    together = bench(server.url, "--max-new-tokens", 12, "--parallel", 16, data=saved)
    assert alone["Output digest"] == together["Output digest"]


@pytest.mark.slow
def test_a_trained_model_gives_one_digest_at_any_parallelism(bench, smollm, tmp_path):
    with running_server(smollm, "--enable-deterministic-inference", "--dtype", "float32") as server:
        flags = ("--max-new-tokens", 16, "--num-shots", 2)
        alone, together = (bench(server.url, *flags, "--parallel", count) for count in (1, 16))
    assert alone["Output digest"] == together["Output digest"]
    assert float(alone["Accuracy"]) >= 0.25  # two of the answers are in the prompt


@pytest.mark.slow
def test_a_bad_row_or_a_refusal_ends_the_run_with_its_cause(bench, server, tmp_path):
    bad = write_rows(tmp_path / "bad.jsonl", [PROBLEMS[0], {"Question": "?", "answer": "1"}])
    with pytest.raises(SystemExit, match="bad.jsonl, line 2: 'question' must be a string"):
        bench(server.url, data=bad)
    with pytest.raises(SystemExit, match="typo.jsonl: No such file"):
        bench(server.url, data=tmp_path / "typo.jsonl")
    with pytest.raises(SystemExit, match="answered 400.*top_p"):
        bench(server.url, "--top-p", 7)


def test_a_download_is_kept_only_if_its_hash_is_right(tmp_path):
    path = tmp_path / "test.jsonl"
    content = b'{"question": "?"}\n'
    with stub_server(lambda *request: (200, content)) as url:
        with pytest.raises(InputError, match="SHA-256 differs"):
            gsm8k.download(url, "0" * 64, path)
        assert not path.exists()
        gsm8k.download(url, hashlib.sha256(content).hexdigest(), path)
    assert path.read_bytes() == content
