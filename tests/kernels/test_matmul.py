import pytest
import torch

from deepseek_det.layers.ops import pick_ops
from deepseek_det_kernels.gemm import tiles
from deepseek_det_kernels.gemm.matmul import matmul
from deepseek_det_kernels.launch import chip_of

from ..helpers import assert_same_bits, relative_error, same_bits
from .conftest import TOLERANCE

ROW_COUNTS = (1, 2, 16, 17, 64, 65, 300)


def operands(rows, columns, depth, dtype, device):
    return torch.randn(rows, depth, device=device).to(dtype), torch.randn(
        columns, depth, device=device
    ).to(dtype)


@pytest.mark.parametrize("shape", [(1, 48, 256), (70, 37, 100)])
def test_linear_is_close_to_float64(ops, device, dtype, shape):
    x, weight = operands(*shape, dtype, device)
    bias = torch.randn(len(weight), device=device).to(dtype)
    reference = x.double() @ weight.double().T
    assert relative_error(ops.linear(x, weight, bias), reference + bias) < TOLERANCE[dtype]
    # Neither TF32 nor a rounding on the way to a float32 result.
    assert (
        relative_error(ops.linear(x, weight, out_dtype=torch.float32), reference)
        < TOLERANCE[torch.float32]
    )


def test_strided_bmm_is_close_to_float64_and_writes_only_its_output(ops, device, dtype):
    a = torch.randn(21, 3, 50, device=device).to(dtype)[:, :, 5:45].transpose(0, 1)
    b = torch.randn(3, 40, 66, device=device).to(dtype)[:, :, ::2]
    memory = torch.full((21, 3, 40), torch.nan, device=device, dtype=dtype)
    out = memory[:, :, :33].transpose(0, 1)
    assert ops.matmul(a, b, out=out) is out
    assert relative_error(out, a.double() @ b.double()) < TOLERANCE[dtype]
    assert memory[:, :, 33:].isnan().all()


@pytest.mark.parametrize("shape", [(0, 4, 8), (4, 0, 8), (4, 8, 0)])
def test_empty_operands_give_what_torch_gives(ops, device, shape):
    x, weight = operands(*shape, torch.float32, device)
    assert_same_bits(ops.linear(x, weight), x @ weight.T)


def test_operands_that_do_not_fit_are_refused(ops, device):
    x, weight = operands(4, 8, 16, torch.float32, device)
    with pytest.raises(ValueError, match="cannot multiply"):
        ops.matmul(x, weight)
    with pytest.raises(ValueError, match="float64"):
        ops.matmul(x.double(), weight.double().T)
    with pytest.raises(ValueError, match="out has shape"):
        ops.matmul(x, weight.T, out=x)


def test_a_row_has_the_same_bits_in_any_batch(ops, device, dtype):
    x, weight = operands(1100, 704, 2048, dtype, device)
    whole = ops.linear(x, weight, out_dtype=torch.float32)
    for rows in ROW_COUNTS:
        assert_same_bits(ops.linear(x[-rows:], weight, out_dtype=torch.float32), whole[-rows:])


def test_the_stock_matmul_fails_that_test(device):
    stock = pick_ops(device, deterministic=False)
    x, weight = operands(1100, 704, 8192, torch.float32, device)
    whole = stock.linear(x, weight)
    assert not all(same_bits(stock.linear(x[-rows:], weight), whole[-rows:]) for rows in ROW_COUNTS)


def test_sharded_columns_and_heads_have_the_same_bits_as_the_whole(ops, device, dtype):
    x, weight = operands(19, 704, 1536, dtype, device)
    assert_same_bits(
        torch.cat([ops.linear(x, part) for part in weight.split([16, 48, 640])], 1),
        ops.linear(x, weight),
    )
    heads = x.view(19, 12, 128)
    matrices = weight.view(12, 128, 704)
    assert_same_bits(
        ops.head_product(heads[:, 5:6], matrices[5:6]), ops.head_product(heads, matrices)[:, 5:6]
    )


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_the_number_of_cpu_threads_leaves_the_same_bits(threads):
    ops = pick_ops("cpu", deterministic=True)
    before = torch.get_num_threads()
    x, weight = operands(20, 576, 7168, torch.float32, "cpu")
    expected = ops.linear(x, weight)
    torch.set_num_threads(threads)
    try:
        assert_same_bits(ops.linear(x, weight), expected)
        assert_same_bits(ops.linear(x, weight[:64]), expected[:, :64])
    finally:
        torch.set_num_threads(before)


@pytest.mark.gpu
def test_every_tile_gives_the_same_bits():
    x, weight = operands(150, 320, 1424, torch.bfloat16, "cuda")
    results = [
        matmul(x, weight.T, out_dtype=torch.float32, tile=tiles.fitted(tile, 2, chip_of(x.device)))
        for tile in (*tiles.DENSE, *(tile._replace(tma=False) for _, tile in tiles.EXPERTS))
    ]
    unaligned = torch.nn.functional.pad(x, (1, 0))[:, 1:]  # which the copy engine cannot feed
    results += [
        matmul(unaligned, weight.T, out_dtype=torch.float32),
        matmul(x, weight.T.contiguous(), out_dtype=torch.float32),
    ]
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.gpu
def test_rows_beyond_two_billion_elements_are_right():
    x, weight = operands(21500, 102400, 64, torch.bfloat16, "cuda")
    ops = pick_ops("cuda", deterministic=True)
    logits = ops.linear(x, weight)
    scales = torch.ones(len(x), device="cuda")
    assert (
        relative_error(logits[-3:], x[-3:].double() @ weight.double().T) < TOLERANCE[torch.bfloat16]
    )
    assert (
        relative_error(sum(ops.normalizer(logits, scales))[-3:], logits[-3:].double().logsumexp(1))
        < 1e-6
    )
