"""Other projects' clients, unchanged, against a server on loopback.

They are installed from PyPI, unless CLIENTS_PYTHON already has them.
The data is written here, and the hub is off.
"""

import json
import os
import re
import subprocess

import pytest

from tests.helpers import python_with, running_server

from .calls import DETERMINISTIC, Api

pytestmark = pytest.mark.slow

SUMS = [
    {"question": f"What is {a} plus {a + 3}?", "answer": f"Add them.\n#### {2 * a + 3}"}
    for a in range(8)
]

SGLANG = "sglang==1.0.1"  # without its dependencies, most of which need a GPU
OTHERS = ("lm-eval[api]==0.4.13", "pybase64", "msgspec", "meteorjson", "pillow", "pyzmq")


@pytest.fixture(scope="module")
def clients_python(tmp_path_factory):
    """A virtual environment of their own, which borrows torch and transformers from this one."""
    if "CLIENTS_PYTHON" in os.environ:
        return os.environ["CLIENTS_PYTHON"]
    return python_with(
        tmp_path_factory.mktemp("clients"), OTHERS, ("--no-deps", SGLANG), borrowing=True
    )


@pytest.fixture(scope="module")
def served(checkpoint):
    """SGLang's checker draws ids up to 50,000."""
    folder = checkpoint("v3", num_hidden_layers=2, vocab_size=50048, max_position_embeddings=8192)
    with running_server(folder, DETERMINISTIC) as server:
        yield server, folder
        Api(server).wait_until_idle()
        assert "Traceback" not in server.log


@pytest.fixture
def run(clients_python, tmp_path):
    def run_module(module, *arguments):
        (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in SUMS))
        environment = os.environ | {
            "HF_DATASETS_OFFLINE": "1",
            "HF_HOME": str(tmp_path),
            "HOME": str(tmp_path),
        }
        command = [clients_python, "-m", module, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        print(done.stdout[-2500:])
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return run_module


@pytest.mark.parametrize(
    ("mode", "flags", "verdict", "times"),
    [
        (
            "single",
            ["--n-trials", 6, "--temperature", 0.8, "--stream"],
            "Total samples: 6, Unique samples: 1\n",
            1,
        ),
        ("prefix", ["--n-trials", 3, "--n-start", 6, "--return-logprob"], "Unique samples: 1\n", 4),
        ("radix_cache", [], "TEST PASSED", 1),
        ("p_vs_d", ["--n-trials", 3], "Logprobs match", 6),
    ],
)
def test_sglangs_checker_passes(served, run, mode, flags, verdict, times):
    address = ["--host", "127.0.0.1", "--port", served[0].port]
    said = run(
        "sglang.test.test_deterministic",
        *address,
        "--test-mode",
        mode,
        "--max-new-tokens",
        8,
        *flags,
    )
    assert said.count(verdict) == times and not re.search("mismatch|FAILED|logprobs differ", said)
    assert mode != "prefix" or "Logprobs are identical across all batch sizes" in said


def test_sglangs_gsm8k_client_gets_the_same_answers_alone_and_in_parallel(served, run, tmp_path):
    flags = [
        "--data-path",
        "sums.jsonl",
        "--num-shots",
        2,
        "--max-new-tokens",
        12,
        "--port",
        served[0].port,
    ]
    answers = []
    for parallel in (1, 8):
        assert "Accuracy:" in run("sglang.test.few_shot_gsm8k", *flags, "--parallel", parallel)
        answers.append((tmp_path / "tmp_output_gsm8k.txt").read_text())
    assert answers[0] == answers[1] and answers[0].count("What is 7 plus 10?") == 1


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat"])
def test_sglangs_serving_benchmark_completes_every_request(served, run, backend):
    server, folder = served
    said = run(
        "sglang.benchmark.server_traffic",
        "--backend",
        backend,
        "--host",
        "127.0.0.1",
        "--port",
        server.port,
        "--tokenizer",
        folder,
        "--dataset-name",
        "random-ids",
        "--num-prompts",
        12,
        "--random-input-len",
        16,
        "--random-output-len",
        8,
        "--random-range-ratio",
        1,
        "--flush-cache",
    )
    assert re.search(r"Successful requests: +12\b", said) and re.search(
        r"Total generated tokens: +96\b", said
    )


def test_lm_eval_gets_the_likelihoods_and_texts_of_generate(served, run, tmp_path):
    server, folder = served
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "sums.jsonl"}},
        "test_split": "test",
        "doc_to_text": "{{question}}",
    }
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": ["7", "eleven"],
            "doc_to_target": 0,
        },
        "write": {
            "doc_to_target": "answer",
            "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 8},
        },
    }
    for name, metric in zip(tasks, ("acc", "exact_match"), strict=True):
        task = shared | tasks[name] | {"task": name, "metric_list": [{"metric": metric}]}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    model = (
        f"model={folder},base_url={server.url}/v1/completions,"
        "tokenizer_backend=huggingface,num_concurrent=4"
    )
    run(
        "lm_eval",
        "--model",
        "local-completions",
        "--model_args",
        model,
        "--include_path",
        ".",
        "--batch_size",
        2,
        "--tasks",
        "choose,write",
        "--log_samples",
        "--output_path",
        "out",
    )
    api = Api(server)

    def samples(name):
        rows = [
            json.loads(line)
            for line in next(tmp_path.glob(f"out/*/samples_{name}_*")).read_text().splitlines()
        ]
        assert len(rows) == len(SUMS)
        return [(row["doc"]["question"], row["filtered_resps"]) for row in rows]

    def ids(text):
        return api.ok("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]

    for question, responses in samples("choose"):
        meta = api.generate(ids(f"{question} eleven"), {"max_new_tokens": 0}, logprob_start_len=0)[
            "meta_info"
        ]
        assert float(responses[1][0]) == sum(
            entry[0] for entry in meta["input_token_logprobs"][-len(" eleven") :]
        )
    for question, responses in samples("write"):
        assert responses == [api.generate(ids(question), {"temperature": 0})["text"]]
