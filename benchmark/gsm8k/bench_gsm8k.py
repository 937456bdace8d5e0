"""Few-shot GSM8K against a running server: accuracy, speed, and a digest of every output."""

import argparse
import hashlib
import json
import re
import sys
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from deepseek_det.errors import InputError, RemoteError
from deepseek_det.tools.arguments import positive
from deepseek_det.tools.remote import Json, Remote, base_url
from deepseek_det.transcripts.jsonl import read_records

DATA_PATH = Path("test.jsonl")
DATA_URL = (
    "https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c"
    "/grade_school_math/data/test.jsonl"
)
DATA_SHA256 = "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14"
STOPS = ["Question", "Assistant:", "<|separator|>"]


class Problem(NamedTuple):
    question: str
    answer: str


def final_number(text: str) -> str | None:
    """SGLang's rule, kept so that accuracies compare:
    the last run of digits, without its sign or decimal point.
    """
    runs = re.findall(r"\d+", text.replace(",", ""))
    if not runs or not runs[-1].isascii():
        return None
    if runs[-1].startswith("0"):
        return None if runs[-1].strip("0") else "0"
    return runs[-1]


def download(url: str, sha256: str, path: Path) -> None:
    print(f"Downloading {url} to {path}", file=sys.stderr)
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            data = response.read()
    except OSError as error:
        raise InputError(f"{path} is missing, and the download failed: {error}") from error
    if hashlib.sha256(data).hexdigest() != sha256:
        raise InputError(f"{url} is not GSM8K's test split: its SHA-256 differs")
    path.write_bytes(data)


def read_problems(path: Path) -> list[Problem]:
    problems = []
    for row in read_records(path):
        for key in Problem._fields:
            if not isinstance(row.value.get(key), str) or not row.value[key].strip():
                raise row.error(
                    f"{key!r} must be a string that is not empty; "
                    f"the row's keys are {list(row.value)}"
                )
        if final_number(row.value["answer"]) is None:
            raise row.error("the answer has no final number")
        problems.append(Problem(row.value["question"], row.value["answer"]))
    if not problems:
        raise InputError(f"{path} holds no questions")
    return problems


def ask_all(remote: Remote, prompts: list[str], sampling: Json, parallel: int) -> list[Json]:
    pool = ThreadPoolExecutor(parallel)
    try:
        futures = [
            pool.submit(remote.generate, {"text": text, "sampling_params": sampling})
            for text in prompts
        ]
        for future in tqdm(as_completed(futures), total=len(futures), unit="question"):
            future.result()  # stop at the first failure
        return [future.result()[0] for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def benchmark(args: argparse.Namespace) -> None:
    remote = Remote(base_url(args.host, args.port), args.api_key)
    if args.data_path == DATA_PATH and not DATA_PATH.exists():
        download(DATA_URL, DATA_SHA256, DATA_PATH)
    problems = read_problems(args.data_path)
    if not 0 <= args.num_shots <= len(problems):
        raise InputError(
            f"--num-shots {args.num_shots}: {args.data_path} has {len(problems)} questions"
        )
    shots = "".join(
        f"Question: {question}\nAnswer: {answer}\n\n"
        for question, answer in problems[: args.num_shots]
    )
    problems = problems[: args.num_questions]
    prompts = [f"{shots}Question: {problem.question}\nAnswer:" for problem in problems]
    sampling = {
        "max_new_tokens": args.max_new_tokens,
        "temperature": args.temperature,
        "top_p": args.top_p,
    }

    start = time.perf_counter()
    if shots:  # puts the shared prefix in the cache
        remote.generate({"text": shots, "sampling_params": {"max_new_tokens": 0}})
    answers = ask_all(remote, prompts, sampling | {"stop": STOPS}, args.parallel)
    latency = time.perf_counter() - start

    texts = [answer["text"] for answer in answers]
    numbers = [final_number(text) for text in texts]
    correct = [
        number == final_number(problem.answer)
        for number, problem in zip(numbers, problems, strict=True)
    ]
    accuracy = sum(correct) / len(correct)
    tokens = sum(answer["meta_info"]["completion_tokens"] for answer in answers)
    digest = hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]
    print(f"Accuracy: {accuracy:.3f}")
    print(f"Invalid: {numbers.count(None) / len(numbers):.3f}")
    print(f"Latency: {latency:.3f} s")
    print(f"Output throughput: {tokens / latency:.3f} token/s")
    print(f"Output digest: {digest}")

    result = {
        "task": "gsm8k",
        "backend": args.backend,
        "latency": round(latency, 3),
        "accuracy": round(accuracy, 3),
        "num_requests": len(problems),
        "other": {"num_questions": len(problems), "parallel": args.parallel, "digest": digest},
    }
    with args.result_file.open("a") as file:
        print(json.dumps(result), file=file)
    if args.raw_result_file:
        with args.raw_result_file.open("w") as file:
            for index, (prompt, text, right) in enumerate(
                zip(prompts, texts, correct, strict=True)
            ):
                print(
                    json.dumps(
                        {"prompt_id": index, "prompt": prompt, "output": text, "correct": right}
                    ),
                    file=file,
                )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--data-path",
        type=Path,
        default=DATA_PATH,
        help="rows of question and answer; test.jsonl is downloaded",
    )
    add("--num-shots", type=int, default=5, help="the file's first rows, which are scored too")
    add("--num-questions", type=positive, default=200)
    add("--max-new-tokens", type=positive, default=512)
    add("--temperature", type=float, default=0.0)
    add("--top-p", type=float, default=1.0)
    add("--parallel", type=positive, default=64, help="requests in flight")
    add("--host", default="127.0.0.1")
    add("--port", type=positive, default=30000)
    add("--api-key")
    add("--backend", choices=["srt"], default="srt")
    add("--result-file", type=Path, default=Path("result.jsonl"), help="gains one line")
    add("--raw-result-file", type=Path, help="gets every prompt and output")
    try:
        benchmark(parser.parse_args(argv))
    except (InputError, RemoteError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
