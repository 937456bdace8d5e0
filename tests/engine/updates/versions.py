"""Second versions of a checkpoint, and a way to tell which one an engine serves."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.helpers import random_prompt, scored_output

PROMPTS = [random_prompt(length) for length in (5, 23)]
SAMPLING = {"max_new_tokens": 3, "temperature": 1.0, "sampling_seed": 0, "ignore_eos": True}


def tensors_of(folder):
    return {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }


@dataclass
class Version:
    folder: Path
    answers: list

    @property
    def tensors(self):
        return tensors_of(self.folder)


def other_checkpoint(folder, target):
    """A copy in which every tensor is reversed, so that one left out of an update shows."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    tensors = {
        name: x.float().flatten().flip(0).view(x.shape).to(x.dtype)
        for name, x in tensors_of(folder).items()
    }
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


def ask(engine):
    return engine.generate(input_ids=PROMPTS, sampling_params=SAMPLING, return_logprob=True)


def answers(engine):
    return [scored_output(result) for result in ask(engine)]


def state(engine):
    return engine.get_server_info()["internal_states"][0]


def assert_serves(engine, version, label):
    results = ask(engine)
    assert [scored_output(result) for result in results] == version.answers
    assert (
        {result["meta_info"]["weight_version"] for result in results}
        == {label}
        == {state(engine)["weight_version"]}
    )
