import copy

import pytest
import torch
import transformers
from torch import nn

from deepseek_det import StartupError
from deepseek_det_patches import patch_model, unpatch_model
from tests.helpers import assert_same_bits, random_prompt, relative_error, same_bits

from .trainers import batched, load, made_up, rescored

IDS = torch.tensor([random_prompt(12)])


@pytest.fixture
def model(checkpoint):
    return load(checkpoint("v3"))


@pytest.fixture(scope="module")
def patched(checkpoint):
    model = load(checkpoint("v3"))
    patch_model(model, context_length=64)
    return model


def test_undoing_restores_the_models_own_bits(model):
    stock = model(IDS).logits
    with pytest.raises(KeyError), patch_model(model) as patch:
        assert 0 < relative_error(model(IDS).logits, stock) < 1e-4
        with pytest.raises(StartupError, match="already patched"):
            patch_model(model)
        raise KeyError
    assert_same_bits(model(IDS).logits, stock)
    patch_model(model)
    patch.undo()  # spent, so it leaves the second patch alone
    assert not same_bits(model(IDS).logits, stock)
    unpatch_model(model)
    assert_same_bits(model(IDS).logits, stock)


def test_parameters_and_saved_files_are_unchanged(model, tmp_path):
    parameters = list(map(id, model.parameters()))
    names = list(model.state_dict())
    model.save_pretrained(tmp_path / "before")
    patch_model(model)
    model(IDS)
    model.save_pretrained(tmp_path / "after")
    assert (list(map(id, model.parameters())), list(model.state_dict())) == (parameters, names)
    before, after = (
        {path.name: path.read_bytes() for path in (tmp_path / x).iterdir()}
        for x in ("before", "after")
    )
    assert "model.safetensors" in before and before == after


def test_a_deep_copy_is_patched_on_its_own(patched):
    expected = patched(IDS).logits
    twin = copy.deepcopy(patched)
    assert_same_bits(twin(IDS).logits, expected)
    twin.model.layers[0].input_layernorm.weight.data.mul_(2)
    assert not same_bits(twin(IDS).logits, expected)
    unpatch_model(twin)
    assert_same_bits(patched(IDS).logits, expected)


def test_the_usual_inputs_and_outputs_work(model):
    options = {"labels": IDS, "output_hidden_states": True}
    expected = model(IDS, **options)
    patch_model(model)
    with torch.inference_mode():
        last = model(
            inputs_embeds=model.get_input_embeddings()(IDS), logits_to_keep=2, return_dict=False
        )[0]
    found = model(IDS, **options)
    found.loss.backward()
    assert_same_bits(last, found.logits[:, -2:])
    torch.testing.assert_close(found.loss, expected.loss)
    torch.testing.assert_close(found.hidden_states, expected.hidden_states, atol=1e-4, rtol=1e-4)


def test_padding_may_be_anywhere_and_numbered_either_way(patched):
    ids = torch.tensor([[0, 0, 5, 6, 7, 0], [5, 0, 0, 6, 7, 0], [0] * 6])
    mask = ids > 0
    expected = patched(torch.tensor([[5, 6, 7]])).logits[0]
    for position_ids in (None, (mask.cumsum(1) - 1).clamp(min=0)):
        assert_same_bits(patched(ids, mask, position_ids).logits[mask], expected.repeat(2, 1))
    assert_same_bits(patched(ids[:1], mask[:1], torch.arange(6)[None]).logits[mask[:1]], expected)


@pytest.mark.parametrize("name", ["v3", "gpt-oss"])
def test_generate_has_the_bits_of_one_whole_pass(checkpoint, name, device):
    model = load(checkpoint(name), torch.bfloat16, device)
    patch_model(model)
    inputs, _ = batched([random_prompt(length) for length in (3, 34, 50)], "left", device)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    out = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    whole = model(
        out.sequences, nn.functional.pad(inputs["attention_mask"], (0, 6), value=1)
    ).logits
    assert_same_bits(torch.stack(out.logits, 1), whole[:, -7:-1])
    beams = [
        model.generate(**inputs, **options, num_beams=2, use_cache=cached)
        for cached in (True, False)
    ]
    assert torch.equal(*beams)


def test_no_gradient_is_claimed_through_a_cache(patched):
    logits = patched(IDS, past_key_values=patched(IDS).past_key_values).logits
    assert_same_bits(logits, patched(IDS.repeat(1, 2)).logits[:, 12:])
    with pytest.raises(RuntimeError, match="past_key_values"):
        logits.sum().backward()


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"attention_mask": torch.ones(1, 1, 12, 12)}, "must have shape"),
        ({"attention_mask": torch.full((1, 12), 2)}, "only 0 and 1"),
        ({"attention_mask": torch.zeros(1, 12)}, "no token"),
        ({"position_ids": 2 * torch.arange(12)[None]}, "rise by 1"),
        ({"position_ids": torch.arange(5)[None]}, "must have shape"),
        ({"input_ids": IDS.repeat(1, 6)}, "context is 64"),
        ({"input_ids": IDS[0]}, "batch, length"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "is_causal"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 12])}, "need position_ids"),
    ],
)
def test_an_input_that_no_server_could_match_is_refused(patched, inputs, cause):
    with pytest.raises(ValueError, match=cause):
        patched(**{"input_ids": IDS} | inputs)


def test_a_cache_that_cannot_be_continued_is_refused(patched, checkpoint):
    with pytest.raises(ValueError, match="DynamicCache"):
        patched(IDS, past_key_values=transformers.StaticCache(patched.config, 32))
    with pytest.raises(ValueError, match="must continue"):
        patched(
            IDS, position_ids=torch.arange(12)[None], past_key_values=patched(IDS).past_key_values
        )
    sliding = load(checkpoint("gpt-oss"))
    patch_model(sliding)
    inputs, _ = batched([random_prompt(45), random_prompt(50)], "right")
    cache = sliding(**inputs).past_key_values
    mask = nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    with pytest.raises(ValueError, match="padding on the left"):
        sliding(IDS[:, :2].T, mask, past_key_values=cache)


class LowRank(nn.Linear):
    def __init__(self, base):
        super().__init__(base.in_features, base.out_features, bias=False)
        self.lora_a = nn.Parameter(torch.zeros(2, base.in_features))


def add_adapter(model):
    attention = model.model.layers[-1].self_attn
    attention.o_proj = LowRank(attention.o_proj)


def store_as_fp8(model):
    model.lm_head.weight = nn.Parameter(
        model.lm_head.weight.to(torch.float8_e4m3fn), requires_grad=False
    )


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (add_adapter, "layers.2.self_attn.o_proj .* merge them"),
        (lambda model: nn.utils.parametrizations.weight_norm(model.lm_head), "lm_head"),
        (store_as_fp8, "quantized weights"),
        (
            lambda model: setattr(model.config, "quantization_config", {"quant_method": "fp8"}),
            "quantized weights",
        ),
        (lambda model: setattr(model.config, "attention_dropout", 0.1), "attention_dropout"),
        (lambda model: setattr(model.config, "moe_layer_freq", 2), "layers.1.mlp"),
        (lambda model: model.model.layers.pop(2), "has 2 layers"),
        (lambda model: model.double(), "float64"),
        (lambda model: model.to("meta"), "on meta"),
        (lambda model: model.lm_head.to("meta"), "spread over"),
        (lambda model: setattr(model.model.layers[1].mlp, "forward", print), "forward replaced"),
    ],
)
def test_a_refused_model_is_left_untouched(model, spoil, cause):
    spoil(model)
    attributes = [set(vars(module)) for module in model.modules()]
    with pytest.raises(StartupError, match=cause):
        patch_model(model)
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_other_models_backends_and_versions_are_refused(model, monkeypatch):
    for other in (model.model, nn.Linear(2, 2)):
        with pytest.raises(
            StartupError, match="is not supported; pass one of .*DeepseekV3ForCausalLM"
        ):
            patch_model(other)
    with pytest.raises(StartupError, match="fa3: it needs a GPU"):
        patch_model(model, "fa3")
    for version in ("4.57.1", "6.0.0.dev0"):
        monkeypatch.setattr("transformers.__version__", version)
        with pytest.raises(StartupError, match=version):
            patch_model(model)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (add_adapter, "merge them"),
        (lambda model: setattr(model, "lm_head", nn.Linear(96, 520, bias=False)), "replaced after"),
        (lambda model: model.bfloat16(), "server's dtype"),
    ],
)
def test_a_later_change_is_never_ignored(model, spoil, cause):
    patch_model(model)
    spoil(model)
    with pytest.raises(StartupError, match=cause):
        rescored(model, made_up(5))


def test_autocast_to_another_dtype_is_refused(patched):
    with torch.autocast("cpu"), pytest.raises(StartupError, match="autocast"):
        patched(IDS)
