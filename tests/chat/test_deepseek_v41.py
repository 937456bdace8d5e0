"""DeepSeek-V4.1's built-in chat format, against `deepseek-recipe` and the published template."""

import random

import deepseek_recipe as recipe
import pytest

from deepseek_det import RequestError
from deepseek_det.chat.chat import Chat
from deepseek_det.chat.encodings import deepseek_v41
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.tokenizer.tokenizer import Tokenizer

from .chats import QUESTION, TOOLS, write_tokenizer
from .encoder_prompts import random_chat
from .test_deepseek_v32 import BOS, rendered
from .test_templates import SOURCES
from .test_tool_calls import BOTH, WRITTEN, history

EFFORTS = [None, "none", "minimal", "low", "medium", "high", "xhigh", "max"]


@pytest.fixture(scope="module")
def v41(route):
    return route("added", deepseek_v41.encode)


def random_request(seed, efforts):
    draws = random.Random(seed)
    messages = random_chat(draws)[draws.randrange(2) :]
    messages += [{"role": "system", "content": "late"}] * (draws.random() < 0.2)
    for message in messages:
        message["content"] = message["content"] or "text"
        if not message.get("tool_calls", True):
            del message["tool_calls"]
    tools = draws.choice([{}, {"tools": TOOLS[:1]}])  # the package fills in a tool's missing keys
    return {"messages": messages, "reasoning_effort": draws.choice(efforts), **tools}


def test_a_checkpoint_without_a_template_gets_the_format_and_its_parsers(checkpoint, tmp_path):
    write_tokenizer(checkpoint("v3"), tmp_path, "text")
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / "config.json").write_text('{"architectures": ["DeepseekV41ForCausalLM"]}')
    chat = Chat(Tokenizer(tmp_path), ServerArgs(str(tmp_path)))
    assert chat.parsers == ("deepseek-v41", "deepseekv41")
    assert rendered(chat, [QUESTION], thinking=False) == f"{BOS}<｜User｜>q<｜Assistant｜></think>"
    assert rendered(chat, [QUESTION]).startswith(f"{BOS}<｜System｜>Reasoning Effort: 75 (")


def test_prompts_are_those_of_deepseeks_package(v41):
    for seed in range(2000):
        fields = random_request(seed, EFFORTS)
        if seed % 10 == 0:  # an agent that asks for a summary may end on an answer
            fields["messages"].append({"role": "assistant", "content": "Done."})
        request = recipe.ChatCompletionRequest({"model": "DeepSeek-V4.1-Flash", **fields})
        conversation = request.convert(recipe.ConversionOptions()).conversation
        theirs = recipe.DeepseekV41Encoding().render_conversation(conversation).prompt
        assert rendered(v41.chat, **fields) == theirs, seed


@pytest.mark.parametrize("model", ["DeepSeek-V4.1-Flash", "DeepSeek-V4.1-Flash-1017"])
def test_prompts_are_those_of_the_published_template(v41, route, model):
    published = route("added", SOURCES[model]).chat
    for seed in range(100):
        fields = random_request(seed, [None, "none", "low", "high", "max"])
        if model.endswith("1017"):  # without tools, it keeps more of the reasoning
            fields["tools"] = TOOLS
        assert rendered(v41.chat, **fields) == rendered(published, **fields), seed


@pytest.mark.parametrize("thinking", [False, True])
def test_an_answer_is_written_back_as_it_came(v41, thinking):
    fields = {"tools": TOOLS, "thinking": thinking}
    written = "So.</think>" * thinking + "Wait.\n\n" + WRITTEN["deepseekv41"]
    answer = v41.answer(written, **fields)
    assert (answer.reasoning, answer.content, answer.calls) == ("So." * thinking, "Wait.", BOTH)
    assert v41.prompt(history(answer), **fields).startswith(v41.prompt(**fields) + written)


def test_the_effort_may_be_a_number(v41):
    assert "Effort: 7 (" in v41.prompt(chat_template_kwargs={"reasoning_effort": 7})
    for effort in (0, 101, True, "top"):
        with pytest.raises(RequestError, match="an integer from 1 to 100"):
            v41.prompt(chat_template_kwargs={"reasoning_effort": effort})


def test_an_image_is_refused(v41):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    with pytest.raises(RequestError, match=r"content\[0\].type .*no vision tower is served"):
        v41.made([{"role": "user", "content": [image]}])
