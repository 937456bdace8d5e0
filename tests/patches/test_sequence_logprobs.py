"""The head in tiles: the server's bits, float64's gradients, and bounded memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deepseek_det.errors import StartupError
from deepseek_det_patches import patch_model, require_zero_gap, sequence_logprobs, token_logprobs
from deepseek_det_patches.trainer.backward import head
from deepseek_det_patches.trainer.backward.head import Targets, scoring_head
from tests.helpers import assert_same_bits, random_prompt, relative_error

from .trainers import batched, load

SEQUENCES = [random_prompt(length) for length in (9, 150, 40)]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch, request):
    if "full_size" not in request.node.name:
        monkeypatch.setattr(head, "TILE_ELEMENTS", 1)


@pytest.mark.parametrize("style", ["left", "right", "packed"])
def test_each_sequence_has_the_bits_of_its_lone_pass_with_logits(checkpoint, device, style):
    model = load(checkpoint("v3"), torch.bfloat16, device)
    patch_model(model)
    inputs, ends = batched(SEQUENCES, style, device)
    found = sequence_logprobs(model, temperature=0.7, **inputs)
    for (row, end), tokens in zip(ends, SEQUENCES, strict=True):
        ids = torch.tensor([tokens], device=device)
        alone = token_logprobs(model(ids).logits[:, :-1], ids[:, 1:], 0.7)
        assert_same_bits(found[row, end - len(tokens) : end - 1], alone[0])
    assert found.count_nonzero() == sum(len(tokens) - 1 for tokens in SEQUENCES)
    assert_same_bits(sequence_logprobs(model, temperature=0.7, last=5, **inputs), found[:, -5:])


def operands(tokens, hidden, vocab, dtype, device):
    torch.manual_seed(0)
    x = torch.randn(2, tokens // 2, hidden, device=device, dtype=dtype, requires_grad=True)
    weight = torch.randn(vocab, hidden, device=device, dtype=dtype).mul_(2 * hidden**-0.5)
    ids = torch.randint(vocab, x.shape[:2], device=device)
    return x, weight.requires_grad_(), ids


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-3)])
@pytest.mark.parametrize("entropy_weight", [0.0, 0.5])
def test_logprobs_entropies_and_gradients_are_close_to_float64(
    device, dtype, bound, entropy_weight
):
    x, weight, ids = operands(400, 48, 520, dtype, device)
    wanted = torch.rand(ids.shape, device=device) < 0.8
    factors = torch.randn(*ids.shape, 2, device=device)
    factors[..., 1] *= entropy_weight
    found = scoring_head(x, weight, Targets(ids, wanted, 1 / 0.7, True))

    every = (x.double() @ weight.double().T / 0.7).log_softmax(2)
    own = every.gather(2, ids[..., None])[..., 0]
    expected = torch.stack([own, -(every.exp() * every).sum(2)], 2) * wanted[..., None]
    assert relative_error(found, expected) < 1e-5
    gradients = [
        torch.autograd.grad((out * factors).sum(), (x, weight)) for out in (found, expected)
    ]
    assert max(map(relative_error, *gradients)) < bound


def test_a_batch_with_nothing_to_score_has_a_gradient_of_zero():
    x, weight, ids = operands(4, 8, 20, torch.float32, "cpu")
    scoring_head(x, weight, Targets(ids, ids < 0, 1.0, True)).sum().backward()
    assert not x.grad.any() and not weight.grad.any()


def test_no_tensor_holds_more_than_a_tile_of_logits():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    x, weight, ids = operands(1024, 16, 1024, torch.float32, "cpu")
    with Watch():
        scoring_head(x, weight, Targets(ids, ids >= 0, 1.0, True)).sum().backward()
    assert max(sizes) == head.TILE_UNIT * 1024


@pytest.mark.gpu
def test_the_head_of_v3_at_full_size_needs_under_3_gb():
    x, weight, ids = operands(32768, 7168, 129280, torch.bfloat16, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    scoring_head(x, weight, Targets(ids, ids >= 0, 1.0, True)).sum().backward()
    needed = torch.cuda.max_memory_allocated() - before
    print(f"{needed / 1e9:.2f} GB, both gradients included")
    assert needed < 3e9


def test_bad_arguments_are_named(checkpoint):
    model = load(checkpoint("llama"))
    ids = torch.tensor([SEQUENCES[0]])
    with pytest.raises(StartupError, match="not patched"):
        sequence_logprobs(model, ids)
    patch_model(model)
    for options, cause in (
        ({"last": 9}, "from 1 to 8"),
        ({"temperature": 0.0}, "temperature"),
        ({"labels": ids}, "labels"),
        ({"attention_mask": ids[:, 1:]}, "attention_mask"),
    ):
        with pytest.raises(ValueError, match=cause):
            sequence_logprobs(model, ids, **options)
    assert model(ids).logits.shape == (1, 9, 520)


def test_the_gap_check_names_the_first_unequal_token_that_counts():
    sampled = -torch.arange(1.0, 7).view(2, 3)
    trained = sampled.clone()
    trained[:, 2] = trained[:, 2].nextafter(torch.tensor(0.0))
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]])
    require_zero_gap(sampled[:, :2], trained[:, :2])
    with pytest.raises(
        RuntimeError, match=r"1 of 5 .* \[1, 2\], token id 15: .* -6, .* -5.9999995"
    ):
        require_zero_gap(sampled, trained, mask, torch.arange(10, 16).view(2, 3))
    with pytest.raises(RuntimeError, match="6 of 6"):
        require_zero_gap(sampled * torch.nan, sampled * torch.nan)
    for other, cause in ((trained[:1], "shape"), (trained.bfloat16(), "float32")):
        with pytest.raises(ValueError, match=cause):
            require_zero_gap(sampled, other)
