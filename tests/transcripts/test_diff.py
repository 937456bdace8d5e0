from html.parser import HTMLParser

import pytest

from tests.tools.conftest import lines_of, write_rows

from .conftest import FROZEN

VERSION_1 = FROZEN / "v1.jsonl"
MARKUP = '<img src=x onerror="a()">{{ 7*7 }}\x1b[2K\ud800'


@pytest.fixture
def diff(command, tmp_path):
    return lambda lines, *flags: command(
        "diff", VERSION_1, write_rows(tmp_path / "other.jsonl", lines), *flags
    )


def test_the_order_of_answers_is_no_difference(diff):
    header, *lines = lines_of(VERSION_1)
    samples = lines.pop(3)
    for index, answer in enumerate(samples["answers"]):  # as a server records them
        sampling = samples["request"]["sampling_params"] | {"n": 1, "sample_index": index}
        request = samples["request"] | {"sampling_params": sampling}
        lines.append(samples | {"request": request, "answers": [answer]})
    status, output = diff([header, *reversed(lines)])
    assert status == 0 and output.endswith("0 of 11 answers differ in their tokens.\n")


def test_each_kind_of_difference_is_named(diff):
    header, *lines = lines_of(VERSION_1)
    header["fingerprint"] = "other"
    header["fingerprint_parts"]["dtype"] = "float32"
    answer = lines[0]["answers"][0]
    answer["output_ids"][3] = 480
    answer["logprobs"][3] = -2.5
    answer["text"] = answer["text"].replace(" w479", "!")
    lines[1]["answers"][0]["logprobs"][2] = -0.5
    lines[2]["request"]["sampling_params"]["top_k"] = 4
    status, output = diff([header, *lines[:-1]])
    assert status == 1
    for expected in (
        "  dtype: bfloat16 in A, float32 in B",
        "A line 2; B line 2: token 3 differs\n  prompt \"Zoë's case: greedy\"\n  after  ' w296",
        "id 479, log-prob -1.9182512760162354\n  B      '!P",
        "id 480, log-prob -2.5",
        "token 2 has log-prob -1.0606688261032104, then -0.5",
        "top_k is 3 in A, 4 in B",
        "1 of 10 answers differ in their tokens.\n2 have the same tokens",
        "A line 10: only in A",
    ):
        assert expected in output


def test_users_text_stays_text(diff, tmp_path):
    lines = lines_of(VERSION_1)
    lines[0]["weights"] = MARKUP
    lines[1]["answers"][0] |= {"output_ids": [], "logprobs": [], "text": MARKUP}
    lines[2]["request"] = {"messages": [{"content": MARKUP}], MARKUP: 1}
    lines[3]["request"]["sampling_params"][MARKUP] = MARKUP
    status, output = diff(lines, "--html", tmp_path / "page.html")
    assert status == 1 and "\x1b" not in output
    assert (tmp_path / "page.html").stat().st_mode & 0o077 == 0
    tags = set()
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text("utf-8"))
    assert "span" in tags and not tags & {"img", "script", "link", "src", "href"}
    assert '<img src=x onerror="a()">{{ 7*7 }}\\x1b[2K\\ud800' in texts


def test_trouble_exits_with_2(diff, tmp_path):
    assert diff([{"text": "a"}])[0] == 2
    status, output = diff(lines_of(VERSION_1), "--html", tmp_path / "other.jsonl")
    assert status == 2 and "would overwrite a transcript" in output


def test_two_runs_of_an_agent_part_at_a_tools_result(command, tmp_path):
    header, line, *_ = lines_of(VERSION_1)
    paths = []
    for clock in ("10:01", "10:02"):
        messages = [{"role": "user", "content": "Go."}, {"role": "tool", "content": f"at {clock}"}]
        turns = [line | {"request": {"messages": messages[:end]}} for end in (1, 2)]
        turns[1]["prompt_ids"] = list(clock.encode())
        paths.append(write_rows(tmp_path / f"{clock[-1]}.jsonl", [header, *turns]))
    status, output = command("diff", *paths)
    assert status == 1 and "A line 3; B line 3: the chats first differ in messages[1]" in output
    assert """at 10:0'\n  A      '1"}'""" in output
