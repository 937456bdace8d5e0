"""The plugin inside SGLang's releases from PyPI, as far as they run on a CPU.

Each release needs a process of its own, so the test runs this file as a program. Besides the GPU's
generation, only what SGLang defines for GPUs alone is stood in for. Attention, graphs and the
scheduler do not run.
"""

import importlib
import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from deepseek_det import StartupError
from deepseek_det.layers.ops import pick_ops
from deepseek_det_patches.sglang_plugin import flags, install
from deepseek_det_patches.sglang_plugin.hooks import lookup

from ..helpers import ROOT, assert_same_bits, child_environment, relative_error
from .test_sglang_plugin_arithmetic import EVERY, SETTINGS

pytestmark = pytest.mark.slow

RELEASES = {
    "0.5.12.post1": ["transformers==5.6.0", "tokenizers==0.22.2"],
    "1.0.1": ["transformers==5.19.0", "meteorjson", "blake3", "xxhash"],
}
IMPORTED = [
    "pybase64",
    "msgspec",
    "orjson",
    "pyzmq",
    "setproctitle",
    "partial-json-parser",
    "gguf",
    "loguru",
    "dill",
    "einops",
    "compressed-tensors==0.15.0.1",
    "apache-tvm-ffi",
    "sentencepiece",
    "pillow",
    "python-multipart",
    "jsonschema",
    "referencing",
    "rpds-py",
    "jsonschema-specifications",
    "uvloop",
    "requests",
]


@pytest.fixture(scope="module", params=RELEASES)
def environment(request, tmp_path_factory):
    site = tmp_path_factory.mktemp("sglang")
    minor = int(torch.__version__.split(".")[1])
    wanted = [
        f"sglang=={request.param}",
        f"torchvision==0.{minor + 15}.*",
        *RELEASES[request.param],
        *IMPORTED,
    ]
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-compile",
        "--target",
        site,
    ]
    subprocess.run([*pip, *wanted], check=True)
    plugin = site / "plugin-0.dist-info"  # so that the project need not be installed
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: deepseek-det\nVersion: 0\n")
    entry_point = "deepseek_det = deepseek_det_patches.sglang_plugin:register"
    (plugin / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entry_point}\n")
    environment = child_environment() | {
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    return environment | {"PYTHONPATH": f"{site}{os.pathsep}{environment['PYTHONPATH']}"}


def run(environment, folder, switch, *arguments):
    command = [sys.executable, "-W", "ignore", "-m", __name__, folder, *arguments]
    environment = environment | {"DEEPSEEK_DET_SGLANG": switch}
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(("switch", "steady"), [("1", True), ("0", False)])
def test_answers_ignore_their_neighbours_with_the_plugin_only(
    environment, checkpoint, switch, steady
):
    process = run(environment, checkpoint("v3"), switch)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout.splitlines()[-1]) == {"steady": steady}
    assert ("deepseek-det plugin is active" in process.stdout + process.stderr) == steady


def test_a_hook_that_fails_ends_the_process(environment, checkpoint):
    process = run(environment, checkpoint("v3"), "1", "broken")
    assert process.returncode == 1 and "did not take effect" in process.stderr.splitlines()[-1]


# The program.


def resolved_flags(folder, is_old, **changes):
    """SGLang's flags for V3 on Blackwell, and the record that holds their resolved values."""
    module = lookup("server_args")
    given = {
        "model_path": folder,
        "device": "cuda",
        "enable_deterministic_inference": True,
    } | changes
    if is_old:
        with mock.patch.multiple(
            module, is_sm100_supported=lambda: True, get_device_memory_capacity=lambda _: 180_000
        ):
            args = module.ServerArgs(**given)
        return args, args
    args = module.ServerArgs(**given)
    with lookup("runtime_context.override_platform")(is_sm100=True):
        args.resolve_once()
    return args, lookup("arg_groups.model_override_base.resolving_view")(args)


def check_flags(folder, is_old, is_on):
    if not is_on:
        with pytest.raises(ValueError, match="trtllm_mla"):
            resolved_flags(folder, is_old)
        return resolved_flags(folder, is_old, attention_backend="triton")[0]
    with pytest.raises(StartupError, match="FlashInfer splits"):
        resolved_flags(folder, is_old, attention_backend="flashinfer")
    args, resolved = resolved_flags(folder, is_old)
    assert resolved.attention_backend == "triton"
    args.check_server_args()
    return args


@torch.no_grad()
def check_layers(is_old):
    ops = pick_ops("cpu", True)
    x = torch.randn(40, 512).bfloat16()
    weight = torch.randn(64, 512).bfloat16()
    router = lookup("models.deepseek_v2.MoEGate.forward")
    with mock.patch.object(lookup("models.deepseek_v2"), "_is_cuda", True):
        logits = router(SimpleNamespace(weight=weight), x)
    assert_same_bits(logits, ops.linear(x, weight, out_dtype=logits.dtype))
    bias = weight[0, :64]
    assert_same_bits(
        torch.nn.functional.linear(x[None], weight, bias)[0], ops.linear(x, weight, bias)
    )
    norm = lookup("layers.layernorm.RMSNorm")(512).bfloat16()
    assert_same_bits(
        norm.forward_cuda(x, x.flip(0))[0], ops.add_rms_norm(x, x.flip(0), norm.weight, 1e-6)[0]
    )
    if is_old:
        topk = lookup("layers.moe.topk")
        scores = torch.randn(40, 64)
        config = topk.TopKConfig(
            6, use_grouped_topk=True, topk_group=3, num_expert_group=8, renormalize=False
        )
        picked = topk.select_experts(x, scores, config)
        weights, ids = topk.grouped_topk.__wrapped__(x, scores, 6, False, 8, 3)
        assert torch.equal(picked.topk_ids.sort().values, ids.sort().values)
        assert relative_error(picked.topk_weights.sort().values, weights.sort().values) < 1e-6


def check_old_penalties():
    """A request's second step, once its second token has reached the host early."""
    request = mock.Mock(origin_input_ids=[1, 2], output_ids=[3, 4], kv_committed_len=3)
    request.sampling_params = lookup("sampling.sampling_params.SamplingParams")(
        frequency_penalty=0.5
    )
    batch = mock.Mock(reqs=[request], device="cpu", enable_overlap=True)
    logits = torch.zeros(1, 5)
    library = lookup("sampling.penaltylib")
    penalizers = library.BatchedPenalizerOrchestrator(5, batch, {library.BatchedFrequencyPenalizer})
    penalizers.cumulate_output_tokens(torch.tensor([4]))
    penalizers.apply(logits)
    assert logits.tolist() == [[0, 0, 0, -0.5, 0]]


def through_the_runner(sampler, output, info, is_old):
    """Requests join a batch as another server's prefills do, and then SGLang's runner samples."""
    count = len(info.temperatures)
    rows = torch.arange(count)
    pool = SimpleNamespace(req_to_token=torch.zeros(64, 16, dtype=torch.int32))
    reqs = [SimpleNamespace(origin_input_ids=list(range(9)), output_ids=[4])] * count
    batch = SimpleNamespace(reqs=reqs, req_pool_indices=rows, req_to_token_pool=pool)
    lookup(f"{install.BATCH}.prepare_for_prebuilt")(batch)
    arguments = output, info, True, [3] * count, [[5, 6]] * count, torch.full((count,), 9)
    runner = mock.MagicMock(req_to_token_pool=pool)
    owner, name = (runner, "sampler") if is_old else (runner.sampling_pipeline, "sample")
    setattr(owner, name, lambda *_, **__: sampler(*arguments))
    forward_batch = mock.MagicMock(req_pool_indices=rows)
    return lookup("model_executor.model_runner.ModelRunner.sample")(runner, output, forward_batch)


def sampled(logits, settings, is_old, **more):
    """Each row's token, log-prob, top tokens and chosen log-probs from SGLang's Sampler,
    and its whole output.
    """
    module = lookup("sampling.sampling_batch_info")
    count = len(settings)
    temperatures, top_ks, top_ps, min_ps = torch.tensor(settings).float().T
    rows = {
        "temperatures": temperatures[:, None],
        "top_ks": top_ks.int(),
        "top_ps": top_ps,
        "min_ps": min_ps,
    }
    rows |= {"vocab_size": logits.shape[1], "device": "cpu", **more}
    seeds = torch.full((count,), 42)
    top_p = any(top_ps < 1)
    min_p = any(min_ps)
    if is_old:
        info = module.SamplingBatchInfo(
            **rows,
            sampling_seed=seeds,
            is_all_greedy=all(top_ks == 1),
            need_top_k_sampling=any(top_ks != EVERY),
            need_top_p_sampling=top_p,
            need_min_p_sampling=min_p,
        )
    else:
        low = int(top_ks.min())
        high = int(top_ks.max())
        facts = module.SamplingFacts.from_top_ks(low, high, need_top_p=top_p, need_min_p=min_p)
        info = module.SamplingBatchInfo(**rows, sampling_seeds=seeds, facts=facts)
    output = lookup("layers.logits_processor.LogitsProcessorOutput")(
        next_token_logits=logits.clone()
    )
    stand_in = "get_tp_group" if is_old else "get_parallel"
    with mock.patch.object(lookup("layers.sampler"), stand_in):
        sampler = lookup("layers.sampler.create_sampler")()
    tokens = through_the_runner(sampler, output, info, is_old)
    columns = (tokens, output.next_token_logprobs, output.next_token_top_logprobs_idx)
    columns += (output.next_token_top_logprobs_val, output.next_token_token_ids_logprobs_val)
    return [[entry.tolist() for entry in row] for row in zip(*columns, strict=True)], output


def is_steady(is_old, is_on):
    # Stock SGLang draws with a GPU kernel,
    # so there only the greedy rows and the log-probs are real.
    if not is_on:
        lookup("layers.sampler").multinomial_with_seed = lambda logprobs, *_, **__: logprobs.argmax(
            1, keepdim=True
        )
    settings = (SETTINGS if is_on else [SETTINGS[0], (0.7, EVERY, 1, 0), (0.7, 1, 1, 0)]) * 4
    logits = torch.randn(len(settings), 520).bfloat16().float()
    alone = [sampled(logits[row, None], [own], is_old)[0][0] for row, own in enumerate(settings)]
    if is_on and not is_old:
        answers, output = sampled(
            logits, settings, is_old, sampling_mask_batch_indices=torch.tensor([0, 3])
        )
        mask = output.sampling_mask_output
        assert answers == alone and mask.lengths.tolist() == [1, 5] and not mask.statuses.any()
        assert set(mask.token_ids[1, :5].tolist()) == set(logits[3].topk(5).indices.tolist())
    return alone == sampled(logits, settings, is_old)[0]


def main(folder, broken=False):
    torch.manual_seed(0)
    # PyPI's build has no operators for a CPU torch.
    vision = torch.library.Library("torchvision", "FRAGMENT")
    for name in ("nms", "qnms"):
        vision.define(f"{name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    sys.modules |= {"IPython": mock.MagicMock(), "IPython.display": mock.MagicMock()}
    sys.modules["soundfile"] = mock.MagicMock(
        __spec__=importlib.util.spec_from_loader("soundfile", None)
    )
    flags.gpu_capability = lambda: 100
    is_old = importlib.import_module("sglang").__version__ < "1"
    is_on = os.environ["DEEPSEEK_DET_SGLANG"] == "1"
    if broken:
        lookup("plugins.hook_registry.HookRegistry")._apply_target = mock.Mock(
            side_effect=RuntimeError
        )
    lookup("plugins.load_plugins")()

    args = check_flags(folder, is_old, is_on)
    if is_old:
        lookup("server_args.set_global_server_args_for_scheduler")(args)
        lookup("models.deepseek_v2").dsv3_fused_a_gemm = lambda a, b: None
        lookup("layers.moe.moe_runner.triton_utils.fused_moe").moe_sum_reduce = (
            lambda x, out, scale: None
        )
    else:
        lookup("runtime_context.publish")(args, role="scheduler")
    lookup(install.BATCH).prepare_for_prebuilt = lambda batch: None
    if is_on:
        lookup("batch_invariant_ops.batch_invariant_ops").get_dispatch_device_backend = lambda: (
            "CPU"
        )
        for _ in range(2):  # a second model in one process turns the mode on again
            lookup("batch_invariant_ops.enable_batch_invariant_mode")()
        check_layers(is_old)
        if is_old:
            check_old_penalties()
    print(json.dumps({"steady": is_steady(is_old, is_on)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
