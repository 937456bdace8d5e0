"""Many mixed requests over HTTP, against a tiny pool.

A tenth are aborted, and a tenth are invalid.
"""

import asyncio
import json
import random
from collections import Counter

import aiohttp
import pytest

from tests.helpers import random_prompt, running_server

from .calls import DETERMINISTIC, THINK_END, Api, lasting
from .test_bad_input import BAD_REQUESTS

psutil = pytest.importorskip("psutil")

IN_FLIGHT = 32
FLAGS = (
    "--max-total-tokens",
    144,
    "--chunked-prefill-size",
    48,
    "--dtype",
    "float32",
    "--log-level",
    "warning",
    "--reasoning-parser",
    "deepseek-r1",
    "--tool-call-parser",
    "llama3",  # whose calls are the shortest
)
# The server's own listing of tools would not fit into the pool.
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}<think>"
)
CALLING = {
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "logit_bias": {str(THINK_END): 7},
    "max_tokens": 56,
}
SETTINGS = (
    {"temperature": 0},
    {"temperature": 1.3, "n": 2},
    {"top_k": 20, "top_p": 0.8, "min_p": 0.02},
    {"frequency_penalty": 0.7, "repetition_penalty": 1.3, "logit_bias": {"1": 6}},
    {"stop": ["w30", "1 w4"]},
)


def make_case(number):
    draw = random.Random(number)
    prompt = random_prompt(24, seed=number % 3)[: draw.randrange(25)] + random_prompt(
        draw.randrange(1, 12), number
    )
    settings = draw.choice(SETTINGS)
    count = draw.choice([0, 1, 3, 6, 12, 24])
    if number == 0:  # its samples outgrow the pool, so preemption does not depend on timing
        settings = {"n": 8, "ignore_eos": True}
        count = 24
    if number % 4 == 1:
        return "/v1/completions", {
            "prompt": prompt,
            "max_tokens": count,
            "seed": number,
            "logprobs": 1,
            **settings,
        }
    if number % 4 == 2:
        messages = [{"role": "user", "content": f"case {number}<eos>"}]
        chat = {"messages": messages, "max_tokens": count, "seed": number, "logprobs": True}
        return "/v1/chat/completions", chat | (CALLING if number % 32 == 2 else settings)
    sampling = settings | {"max_new_tokens": count, "sampling_seed": number}
    scoring = {
        "return_logprob": True,
        "logprob_start_len": draw.choice([-1, -1, 0]),
        "top_logprobs_num": number % 3,
    }
    return "/generate", {"input_ids": prompt, "sampling_params": sampling, **scoring}


def outcome(path, raw, stream):
    """For each sample, the same form from a stream as from a whole reply."""
    items = (
        [json.loads(event[6:]) for event in raw.split(b"\n\n")[:-2]]
        if stream
        else [json.loads(raw)]
    )
    if path == "/generate":
        results = items[0] if isinstance(items[0], list) else items
        return {result["meta_info"]["sample_index"]: lasting(result) for result in results}
    samples = {}
    for choice in (choice for item in items for choice in item["choices"]):
        sample = samples.setdefault(choice["index"], {"text": "", "output_token_logprobs": []})
        message = choice.get("delta" if stream else "message", {})
        sample["text"] += choice.get("text") or message.get("content") or ""
        sample["reasoning"] = sample.get("reasoning", "") + (message.get("reasoning_content") or "")
        if calls := message.get("tool_calls"):
            sample["calls"] = [(call["id"], call["function"]) for call in calls]
        sample["output_token_logprobs"] += choice["logprobs"][
            "token_logprobs" if "text" in choice else "content"
        ]
        sample["finish_reason"] = {"type": choice["finish_reason"]}
    return samples


class Soak:
    def __init__(self, api, distinct):
        self.api = api
        self.cases = [make_case(number) for number in range(distinct)]
        self.seen = Counter()
        self.alone = []
        for path, body in self.cases:
            assert api.call("/flush_cache").status == 200
            self.alone.append(outcome(path, api.call(path, body).raw, stream=False))

    async def _one(self, session, number):
        draw = random.Random(f"request {number}")
        if number % 10 == 0:
            path, body, named = draw.choice([case for case in BAD_REQUESTS if case[1] is not None])
            async with session.post(
                path, data=json.dumps(body) if isinstance(body, dict) else body
            ) as reply:
                assert reply.status == 400 and named in (await reply.json())["error"]["message"]
            return "invalid"
        case = draw.randrange(len(self.cases))
        aborting = number % 10 == 5
        # Or it would end before the abort.
        while aborting and len(self.alone[case][0]["output_token_logprobs"]) < 6:
            case = draw.randrange(len(self.cases))
        path, body = self.cases[case]
        stream = aborting or draw.random() < 0.3
        async with session.post(path, json=body | {"stream": stream, "rid": f"{number}:"}) as reply:
            assert reply.status == 200
            raw = await reply.content.readany() if aborting and draw.random() < 0.7 else b""
            if aborting and draw.random() < 0.5:
                reply.close()
                return "disconnected"
            if aborting:
                (await session.post("/abort_request", json={"rid": f"{number}:"})).release()
            raw += await reply.read()
        self.seen["preempted"] += b'"num_retractions":1' in raw
        self.seen["cache hits"] += b'"cached_tokens":0' not in raw and b'"cached_tokens"' in raw
        found = outcome(path, raw, stream)
        expected = dict(self.alone[case])
        cut = [
            index
            for index in found
            if aborting and found[index]["finish_reason"]["type"] == "abort"
        ]
        for index in cut:
            scores, whole = (
                samples.pop(index)["output_token_logprobs"] for samples in (found, expected)
            )
            if scores != whole[: len(scores)]:
                return "different"
        return "different" if found != expected else "aborted" if cut else "equal"

    def run(self, numbers):
        async def work(session, queue):
            for number in queue:
                kind = await self._one(session, number)
                self.seen[kind] += 1

        async def crowd():
            async with aiohttp.ClientSession(self.api.server.url) as session:
                queue = iter(numbers)
                await asyncio.gather(*(work(session, queue) for _ in range(IN_FLIGHT)))

        asyncio.run(crowd())
        self.api.wait_until_idle()  # which also finds leaked slots


@pytest.fixture
def flags(tmp_path):
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    return [*FLAGS, "--chat-template", template]


def resident_megabytes(server):
    parent = psutil.Process(server.process.pid)
    return [process.memory_info().rss / 2**20 for process in (parent, *parent.children())]


@pytest.mark.parametrize(
    ("count", "distinct"),
    [(240, 24), pytest.param(10_000, 300, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])],
)
def test_every_answer_equals_its_lone_run_and_nothing_leaks(model, flags, count, distinct):
    with running_server(model, DETERMINISTIC, *flags) as server:
        soak = Soak(Api(server), distinct)
        assert any(case[0].get("calls") and case[0]["reasoning"] for case in soak.alone)
        soak.run(range(count // 4))
        early = resident_megabytes(server)
        soak.run(range(count // 4, count))
        late = resident_megabytes(server)
        seen = soak.seen
        print(dict(seen), "MB resident:", early, late)
        assert not seen["different"] and "Traceback" not in server.log
    assert seen["equal"] >= 0.8 * count and seen["invalid"] == count // 10
    assert seen["aborted"] and seen["disconnected"] and seen["preempted"] and seen["cache hits"]
    assert all(after < before + 16 for before, after in zip(early, late, strict=True))


@pytest.mark.slow
def test_the_soak_finds_differences_in_normal_mode(model, flags):
    with running_server(model, *flags) as server:
        soak = Soak(Api(server), 8)  # every case has a seed, so only arithmetic can differ
        soak.run([number for number in range(40) if number % 5])
    assert soak.seen["different"]
