"""A checkpoint as people save it gives transformers' log-probs, or a message with the cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from deepseek_det import StartupError
from deepseek_det.config.files import model_folder
from deepseek_det.models.families import read_config
from tests.engine.updates.versions import other_checkpoint, tensors_of
from tests.helpers import random_prompt, small_engine
from tests.tools.conftest import stub_server

PROMPT = random_prompt(40)
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def loaded(folder, **options):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", **options
    )


def served_logprobs(folder, overrides=None, **flags):
    flags |= {"json_model_override_args": json.dumps(overrides or {})}
    with small_engine(folder, dtype="float32", skip_tokenizer_init=True, **flags) as engine:
        result = engine.generate(
            input_ids=PROMPT,
            sampling_params={"max_new_tokens": 1},
            return_logprob=True,
            logprob_start_len=0,
        )
    return [entry[0] for entry in result["meta_info"]["input_token_logprobs"][1:]]


@torch.no_grad()
def logprobs_of(model):
    ids = torch.tensor(PROMPT)
    table = model(ids[None]).logits[0, :-1].log_softmax(-1)
    return pytest.approx(table.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-3)


def test_one_file_saved_over_shards(checkpoint, tmp_path):
    folder = tmp_path / "saved"
    loaded(checkpoint("llama")).save_pretrained(folder, max_shard_size="500KB")
    old = shutil.copytree(folder, tmp_path / "old")
    new = loaded(other_checkpoint(checkpoint("llama"), tmp_path / "new"))
    new.save_pretrained(folder)
    shutil.copy(old / "model.safetensors.index.json", folder)
    assert served_logprobs(folder) == logprobs_of(new)

    shutil.copytree(old, folder, dirs_exist_ok=True)
    with pytest.raises(StartupError, match="two different sets of weights.*remove the older"):
        served_logprobs(folder)

    loaded(old).save_pretrained(tmp_path / "whole")
    shutil.copy(tmp_path / "whole/model.safetensors", folder)
    assert served_logprobs(folder) == logprobs_of(loaded(old))


@pytest.mark.parametrize("names", [[HEAD], [EMBEDDING, HEAD]])
def test_a_tied_tensor_may_be_saved_under_either_name(checkpoint, tmp_path, names):
    tied = checkpoint("llama", tie_word_embeddings=True)
    folder = shutil.copytree(tied, tmp_path / "copy")
    tensors = tensors_of(tied)
    table = tensors.pop(EMBEDDING)
    save_file(tensors | {name: table.clone() for name in names}, folder / "model.safetensors")
    assert served_logprobs(folder) == logprobs_of(loaded(tied))


def test_a_tied_config_with_a_head_of_its_own_says_how_to_use_it(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama", tie_word_embeddings=True), tmp_path / "copy")
    shutil.copy(checkpoint("llama") / "model.safetensors", folder)
    with pytest.raises(StartupError, match="lm_head.weight differs.*tie_word_embeddings"):
        served_logprobs(folder)
    assert served_logprobs(folder, {"tie_word_embeddings": False}) == logprobs_of(loaded(folder))


@pytest.mark.parametrize("name", ["v2", "v3", "qwen3-moe"])
def test_stacked_experts_give_the_published_forms_bits(checkpoint, tmp_path, name):
    loaded(checkpoint(name)).save_pretrained(tmp_path, save_original_format=False)
    tensors = tensors_of(tmp_path)
    stack = "model.layers.1.mlp.experts.gate_up_proj"
    assert stack in tensors
    assert served_logprobs(tmp_path) == served_logprobs(checkpoint(name))
    save_file(tensors | {stack: tensors[stack][:-1]}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=f"experts.11.gate_proj.weight .* is not in {stack}"):
        served_logprobs(tmp_path)


@pytest.mark.parametrize("scaling", [YARN, {"rope_type": "linear", "factor": 4.0}])
def test_rope_scaling_lengthens_the_context_by_its_factor(checkpoint, scaling):
    folder = checkpoint("qwen3", max_position_embeddings=16)
    overrides = {"rope_scaling": scaling}
    expected = logprobs_of(loaded(checkpoint("qwen3", max_position_embeddings=16, **overrides)))
    assert served_logprobs(folder, overrides, context_length=64) == expected
    with pytest.raises(StartupError, match="this model allows 64"):
        served_logprobs(folder, overrides, context_length=65)


@pytest.mark.parametrize(
    ("overrides", "meaning"),
    [
        ({"rope_scaling": YARN}, {"rope_scaling": YARN}),
        ({"rope_parameters": YARN}, {"rope_scaling": YARN}),
        ({"rope_theta": 500}, {"rope_theta": 500}),
    ],
)
def test_a_rope_override_means_the_same_for_both_forms_of_config(
    checkpoint, tmp_path, overrides, meaning
):
    own = {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    published = checkpoint("qwen3", **own)
    loaded(published).config.save_pretrained(tmp_path)
    expected = read_config(checkpoint("qwen3", **own | meaning)).rope
    for folder in (published, tmp_path):
        assert read_config(folder, overrides).rope == expected


def test_a_wrappers_prefix_and_an_adapter_are_named(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "copy")
    tensors = load_file(checkpoint("llama") / "model.safetensors")
    save_file({f"_orig_mod.{name}": x for name, x in tensors.items()}, folder / "model.safetensors")
    with pytest.raises(StartupError, match="names begin with '_orig_mod.'"):
        served_logprobs(folder)
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(StartupError, match="holds an adapter"):
        served_logprobs(folder)


def test_a_gated_repository_keeps_its_reason(tmp_path, monkeypatch):
    import huggingface_hub
    from huggingface_hub.utils import get_session, hf_raise_for_status

    reason = "Access to model org/gated is restricted. Please log in."

    def download(*arguments, **options):
        response = get_session().get(url)
        response.headers.update({"X-Error-Code": "GatedRepo", "X-Error-Message": reason})
        hf_raise_for_status(response)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with stub_server(lambda *request: (401, b"")) as url, pytest.raises(StartupError, match=reason):
        model_folder("org/gated")
