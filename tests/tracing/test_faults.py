"""A fault is planted in each kind of layer, and `locate` must name its operation."""

import contextlib
from functools import partial

import pytest
import torch

from deepseek_det import locate
from deepseek_det.models.synthetic import CONFIGS
from deepseek_det_kernels.weight_formats import tensors_of
from tests.helpers import random_prompt

from .sides import CoreSide, changed_operation, changed_weight

PROMPT = random_prompt(30)
TOKEN = 7  # whose arithmetic is wrong
L0 = "model.layers.0"
L1 = "model.layers.1"


def located(bench, fault, prompt=PROMPT):
    core = bench.core(64, disable_cuda_graph=True)
    return locate(CoreSide(core), CoreSide(core, partial(fault, bench.model)), prompt)


@pytest.mark.parametrize(
    ("family", "tensor", "operation"),
    [
        ("v32", "model.embed_tokens.weight", "model.embed_tokens"),
        ("v32", f"{L0}.mlp.up_proj.weight", f"{L0}.mlp.up_proj"),
        ("v32", f"{L1}.input_layernorm.weight", f"{L1}.input_layernorm"),
        ("v32", f"{L1}.self_attn.kv_a_layernorm.weight", f"{L1}.self_attn.kv_a_layernorm"),
        ("v32", f"{L1}.self_attn.kv_b_proj.weight", f"{L1}.self_attn.kv_b_proj: queries"),
        ("v32", f"{L1}.self_attn.indexer.k_norm.bias", f"{L1}.self_attn.indexer.k_norm"),
        ("v32", f"{L1}.mlp.gate.weight", f"{L1}.mlp.gate"),
        ("v32", f"{L1}.mlp.gate.e_score_correction_bias", f"{L1}.mlp: routing"),
        ("v32", f"{L1}.mlp.experts.4.down_proj.weight", f"{L1}.mlp.experts: down"),
        ("v32", f"{L1}.mlp.shared_experts.up_proj.weight", f"{L1}.mlp.shared_experts: gate and up"),
        ("v32", "lm_head.weight", "lm_head"),
        ("gpt-oss", f"{L1}.self_attn.v_proj.bias", f"{L1}.self_attn.v_proj"),
        ("gpt-oss", f"{L1}.self_attn.sinks", f"{L1}.self_attn: attention"),
        ("v4", "layers.1.attn.compressor.ape", "layers.1.attn.compressor"),
        ("v4", "layers.1.attn.indexer.compressor.ape", "layers.1.attn.indexer.compressor"),
        ("v4", "layers.0.ffn.gate.tid2eid", "layers.0.ffn: routing"),
        ("v4", "layers.2.hc_ffn_base", "layers.2.hc_ffn"),
        ("v4", "hc_head_fn", "hc_head"),
        ("v41-fp4", "layers.1.engram.embed.weight", "layers.1.engram.embed"),
        ("v4", "layers.2.ffn.shared_experts.w3.weight", "layers.2.ffn.shared_experts.w3"),
    ],
)
def test_a_changed_weight_is_named_with_its_operation(bench, device, family, tensor, operation):
    first = located(bench(family, device), partial(changed_weight, name=tensor)).first
    assert (first.operation, first.differing_weights) == (operation, [tensor])


@pytest.mark.slow
@pytest.mark.parametrize("family", CONFIGS)
def test_every_tensor_of_a_layer_is_found_by_the_first_operation_that_reads_it(bench, family):
    names = bench(family).model.weights.placements
    own = [name for name in names if "layers.1." in name or "layers" not in name]
    for name in own:
        if ".experts." in name and ".experts.2." not in name and "gpt-oss" not in family:
            continue
        if names[name][0].piece.shape != (1,):  # one value cannot be reversed
            first = located(bench(family), partial(changed_weight, name=name)).first
            assert first.differing_weights == [name], (name, first)


def off_by_one_bit(values, rows_per_token=1, row=0):
    """The lowest bit of a token's first value is wrong."""
    values = values.clone()
    integers = values.view({2: torch.int16, 4: torch.int32}[values.itemsize])
    integers.flatten(1)[TOKEN * rows_per_token + row, 0] ^= 1
    return values


def in_result(name, tensor=None, change=off_by_one_bit):
    """A fault in the first result of an operation, where that is given the tensor."""

    def fault(model):
        def is_given(arguments):
            for argument in arguments:
                if isinstance(argument, tuple) and is_given(argument):
                    return True
                if hasattr(argument, "shape") and any(map(holds, tensors_of(argument))):
                    return True
            return False

        def holds(given):
            own = tensors_of(model.weights.placements[tensor][0].target)[0]
            return given.untyped_storage().data_ptr() == own.untyped_storage().data_ptr()

        def wrap(operation):
            def faulty(*arguments, **options):
                out = operation(*arguments, **options)
                if tensor and not is_given(arguments):
                    return out
                return (change(out[0]), *out[1:]) if isinstance(out, tuple) else change(out)

            return faulty

        return changed_operation(model, name, wrap)

    return fault


def in_arguments(name, change):
    def wrap(operation):
        return lambda *arguments: operation(*change(*arguments))

    return lambda model: changed_operation(model, name, wrap)


@contextlib.contextmanager
def other_scale(model):
    attention = vars(model.decoder.layers[1].attention)
    scale = attention["scale"]
    attention["scale"] = scale * 1.1
    try:
        yield
    finally:
        attention["scale"] = scale


@contextlib.contextmanager
def other_embedding(model):
    """Only the lookup is wrong: the tensor that is hashed is as it was."""
    embedding = torch.nn.functional.embedding
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.nn.functional.embedding", lambda *x: off_by_one_bit(embedding(*x)))
        yield


def worst_keys(index, *others):
    return index._replace(weights=-index.weights), *others


def worst_entries(q, weights, *others):
    return q, -weights, *others


def other_eps(layer, *others):
    return layer._replace(eps=0.5), *others


def fewer_iterations(state, weights):
    return state, weights._replace(iterations=1)


IN_ROUTED_PICK = partial(off_by_one_bit, rows_per_token=4, row=2)
IN_SHARED_PICK = partial(off_by_one_bit, rows_per_token=4, row=3)
EXPERTS = f"{L1}.mlp.experts.0.down_proj.weight"

ARITHMETIC = [
    ("v32", other_embedding, "model.embed_tokens", TOKEN),
    ("v32", in_result("activate"), f"{L0}.mlp: activation", TOKEN),
    ("v32", in_result("linear", f"{L0}.mlp.down_proj.weight"), f"{L0}.mlp.down_proj", TOKEN),
    ("v32", in_result("add_rms_norm", "model.norm.weight"), "model.norm", TOKEN),
    ("v32", in_result("head_product"), f"{L0}.self_attn.kv_b_proj: queries", TOKEN),
    ("v32", other_scale, f"{L1}.self_attn: attention", 1),  # the first token has one key
    ("v32", in_arguments("choose_keys", worst_keys), f"{L0}.self_attn.indexer: choice", 24),
    ("v32", in_result("route"), f"{L1}.mlp: routing", TOKEN),
    ("v32", in_result("expert_linear", EXPERTS, IN_ROUTED_PICK), f"{L1}.mlp.experts: down", TOKEN),
    (
        "v32",
        in_result("expert_linear", EXPERTS, IN_SHARED_PICK),
        f"{L1}.mlp.shared_experts: down",
        TOKEN,
    ),
    ("v32", in_result("combine"), f"{L1}.mlp", TOKEN),
    ("v32", in_result("linear", "lm_head.weight"), "lm_head", TOKEN),
    ("gpt-oss", in_result("rope_and_cache"), f"{L0}.self_attn: RoPE of queries", TOKEN),
    ("gpt-oss", other_scale, f"{L1}.self_attn: attention", 0),
    ("v4", in_arguments("compress", other_eps), "layers.1.attn.compressor", 3),
    ("v4", in_arguments("choose_entries", worst_entries), "layers.1.attn.indexer: choice", 27),
    ("v4", in_arguments("hyper_connect", fewer_iterations), "layers.0.hc_attn", 0),
    ("v4", in_result("hyper_connect", "layers.1.ffn_norm.weight"), "layers.1.ffn_norm", TOKEN),
    (
        "v4",
        in_result("attend_compressed", "layers.2.attn.attn_sink"),
        "layers.2.attn: attention",
        7,
    ),
    ("v41-fp4", in_result("add_memory", "layers.3.engram.q_weight"), "layers.3.engram", TOKEN),
    (
        "v41-fp4",
        in_result("linear", "layers.6.ffn.shared_experts.w2.weight"),
        "layers.6.ffn.shared_experts.w2",
        TOKEN,  # a served prefill would leave this row out of the last layer
    ),
]


@pytest.mark.parametrize(
    ("family", "fault", "operation", "position"), ARITHMETIC, ids=[row[2] for row in ARITHMETIC]
)
def test_changed_arithmetic_is_named_with_equal_weights(
    bench, device, family, fault, operation, position
):
    first = located(bench(family, device), fault).first
    assert (first.operation, first.position, first.differing_weights) == (operation, position, [])
    assert first.token_id == PROMPT[position] and first.largest_difference > 0


def test_the_report_says_how_much_differs_in_a_later_chunk(bench):
    def late(values):
        return off_by_one_bit(values) if len(values) < 256 else values

    found = located(bench("gpt-oss"), in_result("linear", "lm_head.weight", late), None)
    first = found.first
    assert (first.position, first.layer, first.differing_values) == (256 + TOKEN, None, 1)
    assert 0 < first.relative_error < 1e-7 and not found.unsteady_sides
    assert "1 of its 520 values differ" in str(found) and "weights are equal" in str(found)


def test_a_side_that_does_not_repeat_itself_is_said_to_be_unsteady(bench):
    noisy = in_result("combine", change=lambda values: values + torch.rand_like(values))
    assert located(bench("gpt-oss"), noisy).unsteady_sides == ["B"]
