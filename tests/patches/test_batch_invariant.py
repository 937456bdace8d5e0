import pytest
import torch
import torch.nn.functional as F

from deepseek_det_patches import batch_invariant, disable_batch_invariant, enable_batch_invariant
from tests.helpers import assert_same_bits, relative_error, same_bits

DEPTH = 1100
WIDTH = 72

# Each maps rows x [rows, DEPTH], a matrix w [DEPTH,
# WIDTH] and a vector b [WIDTH] to a result with a row per row.
OPERATIONS = {
    "mm": lambda x, w, b: x @ w,
    "strided": lambda x, w, b: (w.T[::2, 1:] @ x.T[1:]).T,
    "mv": lambda x, w, b: x @ w[:, 0],
    "dot": lambda x, w, b: torch.stack([row @ w[:, 0] for row in x]),
    "bmm": lambda x, w, b: torch.bmm(x[:, None], w.expand(len(x), -1, -1)),
    "einsum": lambda x, w, b: torch.einsum(
        "thd,hdw->thw", x.unflatten(1, (2, -1)), w.unflatten(0, (2, -1))
    ),
    "linear": lambda x, w, b: F.linear(x, w.T, b),
    "linear of a slice": lambda x, w, b: F.linear(x[:, None].repeat(1, 3, 1)[:, 1:2], w.T, b),
    "addmm": lambda x, w, b: torch.addmm(x[:, :WIDTH], x, w, beta=0.3, alpha=-1.7),
    "addmm in place": lambda x, w, b: x[:, :WIDTH].clone().addmm_(x, w, alpha=2),
    "addmv": lambda x, w, b: torch.addmv(x[:, 0], x, w[:, 0], beta=2),
    "baddbmm": lambda x, w, b: torch.baddbmm(b, x[:, None], w.expand(len(x), -1, -1), alpha=0.5),
    "log_softmax": lambda x, w, b: x.log_softmax(-1),
    "log_softmax down": lambda x, w, b: x.T.contiguous().log_softmax(0).T,
    "mean": lambda x, w, b: x.mean(1),
    "mean down": lambda x, w, b: x.T.contiguous().mean(0, keepdim=True)[0],
    "mean of two": lambda x, w, b: x.unflatten(1, (10, 2, -1)).mean((-1, 1)),
    "rms_norm": lambda x, w, b: F.rms_norm(x, (DEPTH,), w[:, 0], 1e-5),
    "plain rms_norm": lambda x, w, b: F.rms_norm(x.unflatten(1, (2, -1)), (2, DEPTH // 2)),
}

# Each compiles kernels.
ON_A_GPU = ("mm", "einsum", "linear of a slice", "baddbmm", "log_softmax", "mean", "rms_norm")
EACH_OPERATION = pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in OPERATIONS),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ON_A_GPU),
    ],
)


def operands(device, dtype=torch.float32, rows=37):
    generator = torch.Generator().manual_seed(0)
    shapes = ((rows, DEPTH), (DEPTH, WIDTH), (WIDTH,))
    return [
        torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()
        for shape in shapes
    ]


def is_invariant(operation, x, w, b):
    whole = operation(x, w, b)
    return all(
        same_bits(operation(x[rows], w, b), whole[rows])
        for rows in (slice(1), slice(5, 8), slice(-1, None))
    )


@EACH_OPERATION
def test_a_row_has_the_same_bits_alone_and_in_a_batch(name, device):
    with batch_invariant():
        for dtype in (torch.bfloat16, torch.float32)[: 1 + (device == "cpu")]:
            assert is_invariant(OPERATIONS[name], *operands(device, dtype))


def test_torchs_own_operators_are_not_invariant(device):
    assert not all(is_invariant(operation, *operands(device)) for operation in OPERATIONS.values())


@EACH_OPERATION
def test_results_and_gradients_are_close_to_float64(name, device):
    def run(inputs):
        out = OPERATIONS[name](*inputs)
        weights = torch.linspace(-1, 2, out.numel()).to(out).view(out.shape)
        return out, *(
            grad
            for grad in torch.autograd.grad(out, inputs, weights, allow_unused=True)
            if grad is not None
        )

    expected = run(operands("cpu", torch.float64))
    inputs = operands(device)
    with batch_invariant():
        found = run(inputs)
        with torch.inference_mode():
            assert_same_bits(OPERATIONS[name](*inputs), found[0])
    assert max(relative_error(*pair) for pair in zip(found, expected, strict=True)) < 1e-5


@torch.no_grad()
def test_out_may_be_strided_empty_or_an_input(device):
    x, w, b = operands(device)
    calls = [
        (torch.mm, x, w),
        (torch.bmm, x[None], w[None]),
        (torch.addmm, b, x, w),
        (torch.baddbmm, b, x[None], w[None]),
        (torch.matmul, x, w),
        (torch.mv, x, w[:, 0]),
        (torch.mean, x, 1),
        (torch.log_softmax, x, 1),
    ]
    with batch_invariant():
        for function, *args in calls:
            expected = function(*args)
            for out in (x.new_empty(0), x.new_empty(*expected.shape, 2)[..., 0]):
                assert function(*args, out=out) is out
                assert_same_bits(out, expected)
        base = b.repeat(len(x), 1)
        assert_same_bits(torch.addmm(base, x, w, out=base), torch.addmm(b, x, w))


EDGES = [
    lambda new: new(0, 4) @ new(4, 3),
    lambda new: new(2, 0) @ new(0, 3),
    lambda new: new(2, 4) @ new(4, 0),
    lambda new: new(0, 2, 4) @ new(0, 4, 3),
    lambda new: new(0) @ new(0),
    lambda new: torch.addmm(new(3), new(2, 0), new(0, 3), beta=2),
    lambda new: F.linear(new(2, 0, 4), new(3, 4), new(3)),
    lambda new: F.linear(new(4), new(3, 4), new(3)).relu_(),
    lambda new: torch.addmm(new(2, 3) * torch.nan, new(2, 4), new(4, 3), beta=0),
    lambda new: new(0, 3).log_softmax(1),
    lambda new: new(3, 0).log_softmax(1),
    lambda new: new(()).log_softmax(0),
    lambda new: new(2, 3).half().log_softmax(1, dtype=torch.float32),
    lambda new: new(3, 0).mean(1),
    lambda new: new(0, 3).mean(1),
    lambda new: new(()).mean(),
    lambda new: new(2, 3).mean(),
    lambda new: new(2, 3).double().mean(0),
    lambda new: new(2, 3).long().mean(1, dtype=torch.float32),
    lambda new: F.rms_norm(new(0, 4), (4,)),
    lambda new: F.rms_norm(new(2, 4).bfloat16() / 1024, (4,)),
]


@pytest.mark.parametrize("edge", EDGES)
def test_edge_cases_agree_with_torch(edge, device):
    def new(*shape):
        return torch.ones(*shape, device=device)

    with batch_invariant():
        found = edge(new)
    torch.testing.assert_close(found, edge(new), equal_nan=True)


@pytest.mark.gpu
def test_a_float32_result_of_bfloat16_operands_is_invariant_too():
    with torch.no_grad(), batch_invariant():
        x, w, b = operands("cuda", torch.bfloat16)
        assert is_invariant(lambda x, w, b: torch.mm(x, w, out_dtype=torch.float32), x, w, b)
        assert_same_bits(torch.bmm(x[None], w[None], out_dtype=torch.float32)[0].bfloat16(), x @ w)


def test_autocast_and_integer_products_still_work():
    x, w, b = operands("cpu")
    with batch_invariant():
        with torch.autocast("cpu"):
            found = F.linear(x, w.T, b)
        assert_same_bits(found, F.linear(x.bfloat16(), w.T.bfloat16(), b.bfloat16()))
        assert (torch.full((1, 2), 2**30) @ torch.full((2, 1), 2**30 + 1)).item() == 2**61 + 2**31


def test_what_cannot_be_invariant_raises(device):
    x = torch.ones(2, 2, device=device)
    calls = [
        lambda: x.double() @ x.double(),
        lambda: x.cfloat() @ x.cfloat(),
        lambda: x.double().log_softmax(1),
        lambda: F.rms_norm(x.double(), (2,)),
        lambda: torch.addbmm(x, x[None], x[None]),
    ]
    with batch_invariant():
        for call in calls:
            with pytest.raises(NotImplementedError, match="cannot be made batch-invariant"):
                call()
        for call in (lambda: x @ x[:1], lambda: x @ x.half(), lambda: torch.mm(x, x, out=x.half())):
            with pytest.raises(RuntimeError, match="shapes|float16"):
                call()


def is_on():
    try:
        torch.ones(1, 1).double() @ torch.ones(1, 1).double()
    except NotImplementedError:
        return True
    return False


def test_it_nests_and_restores_on_an_exception():
    inputs = operands("cpu")
    before = [operation(*inputs) for operation in OPERATIONS.values()]
    with pytest.raises(KeyError), batch_invariant():
        with batch_invariant():
            assert is_on()
        enable_batch_invariant()
        disable_batch_invariant()
        assert is_on()
        raise KeyError
    assert not is_on()
    assert all(map(same_bits, before, (operation(*inputs) for operation in OPERATIONS.values())))
    with pytest.raises(RuntimeError, match="more often"):
        disable_batch_invariant()
