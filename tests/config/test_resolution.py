"""Flags, and what they resolve to for a model on each kind of processor."""

import pytest

from deepseek_det import StartupError
from deepseek_det.config.hardware import Hardware, check_assembler
from deepseek_det.config.resolution import GIB, keeps_fp8, resolve
from deepseek_det.config.server_args import ServerArgs, parse_args
from deepseek_det.models.families import parse_config
from deepseek_det.models.synthetic import CONFIGS

from ..models.shapes import V2_LITE, V3

CHIPS = (None, 80, 89, 90, 100, 120)  # None is a CPU
LLAMA = CONFIGS["llama"] | {"head_dim": 128}
GPT_OSS = CONFIGS["gpt-oss"] | {"head_dim": 64}
FLAG = "--enable-deterministic-inference"


def resolved(
    flags="", model=V2_LITE, chip=90, memory=80, libraries=("triton", "fa3", "flashinfer")
):
    hardware = Hardware(chip, memory * GIB, dict.fromkeys(libraries, "1"))
    return resolve(
        parse_args(["--model-path", "unused", *flags.split()]), parse_config(model), hardware
    )


def backend_or_refusal(flags, **setting):
    try:
        return resolved(flags, **setting)[0].attention_backend
    except StartupError:
        return "-"


@pytest.mark.parametrize("model", [V2_LITE, V3, LLAMA], ids=["v2-lite", "v3", "llama"])
@pytest.mark.parametrize(
    ("flags", "backends"),
    #                                              CPU          SM80       SM89       SM90
    # SM100      SM120.
    [
        (FLAG, "torch_native triton     triton     fa3        triton     triton"),
        ("", "torch_native triton     triton     fa3    flashinfer flashinfer"),
        ("--dtype float32", "torch_native triton     triton     triton     triton     triton"),
        (
            f"{FLAG} --attention-backend triton",
            "-            triton     triton     triton     triton     triton",
        ),
        (
            f"{FLAG} --attention-backend fa3",
            "-            -          -          fa3        -          -",
        ),
        (
            f"{FLAG} --attention-backend flashinfer",
            "-            -          -          -          -          -",
        ),
        (
            f"{FLAG} --attention-backend torch_native",
            "torch_native -          -          -          -          -",
        ),
        ("--attention-backend fa3", "-            -          -          fa3        -          -"),
        ("--attention-backend flashinfer", "-" + " flashinfer" * 5),
    ],
)
def test_the_backend_on_each_chip(model, flags, backends):
    assert [backend_or_refusal(flags, model=model, chip=chip) for chip in CHIPS] == backends.split()


@pytest.mark.parametrize("flags", [FLAG, ""])
@pytest.mark.parametrize(
    ("setting", "why"),
    [
        ({"libraries": ["triton"]}, "not installed: run pip install '.[fa3]'"),
        ({"model": CONFIGS["v3"]}, "head sizes"),
        ({"model": GPT_OSS}, "sinks and sliding windows"),
    ],
)
def test_triton_is_the_default_where_no_other_backend_can_serve_and_the_log_says_why(
    flags, setting, why
):
    assert {backend_or_refusal(flags, chip=chip, **setting) for chip in CHIPS[1:]} == {"triton"}
    assert any(
        "triton: not fa3, because" in line and why in line for line in resolved(flags, **setting)[1]
    )


@pytest.mark.parametrize(
    ("flags", "setting", "cause"),
    [
        (
            f"{FLAG} --attention-backend flashinfer",
            {},
            "cannot be deterministic; use fa3 on Hopper, or triton",
        ),
        (
            "--attention-backend fa3",
            {"chip": 100},
            r"MLA on Hopper \(SM90\) only, and this GPU is SM100; use triton",
        ),
        ("--attention-backend fa3", {"libraries": ["triton"]}, r"pip install '\.\[fa3\]'"),
        (
            "--attention-backend flashinfer",
            {"libraries": ["triton"]},
            r"pip install '\.\[flashinfer\]'",
        ),
        ("--attention-backend triton", {"chip": None}, "needs a GPU"),
        ("", {"libraries": []}, r"pip install '\.\[gpu\]'"),
        ("", {"chip": 75}, "SM80 or newer"),
        ("", {"chip": 130}, "SM130, and the kernels are built for SM80, "),
        ("--context-length 163841", {}, "this model allows 163840"),
        ("--enable-return-routed-experts", {"model": LLAMA}, "no experts"),
    ],
)
def test_a_refusal_says_why(flags, setting, cause):
    with pytest.raises(StartupError, match=cause):
        resolved(flags, **setting)


def test_a_chip_that_tritons_assembler_does_not_know_is_refused(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    ptxas = tmp_path / "ptxas"
    ptxas.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.9, V12.9.86'\n")
    ptxas.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", str(ptxas))
    check_assembler(103)
    with pytest.raises(StartupError, match=r"SM110, which Triton's ptxas 12\.9 .* CUDA 13"):
        check_assembler(110)


@pytest.mark.parametrize("chip", CHIPS)
def test_mla_is_pinned_by_the_flag_and_fp8_is_kept_where_the_chip_has_it(chip):
    assert "AttnForwardMethod: pinned to MLA, for determinism" in resolved(FLAG, chip=chip)[1]
    assert "AttnForwardMethod: MHA or MLA, per batch" in resolved(chip=chip)[1]
    for flags, kept in (("", chip not in (None, 80)), ("--dtype float", False)):
        args, reasons = resolved(flags, V3, chip)
        assert keeps_fp8(args, parse_config(V3), Hardware(chip, GIB)) == kept
        assert any("dequantized" in line for line in reasons) != kept


@pytest.mark.parametrize(
    ("flags", "model", "on_cpu", "on_gpu"),
    [
        ("", V2_LITE, "bfloat16", "bfloat16"),
        ("", V2_LITE | {"torch_dtype": "float16"}, "float16", "float16"),
        ("", V2_LITE | {"torch_dtype": "float32"}, "float32", "float16"),
        ("", V3 | {"torch_dtype": None}, "bfloat16", "bfloat16"),
        ("--dtype half", V2_LITE, "float16", "float16"),
    ],
)
def test_the_dtype(flags, model, on_cpu, on_gpu):
    assert [resolved(flags, model, chip)[0].dtype for chip in (None, 90)] == [on_cpu, on_gpu]


@pytest.mark.parametrize(
    ("chip", "memory", "chunk", "fraction"),
    [
        (None, 512, 2048, 0.8),
        (80, 40, 4096, 0.8),
        (89, 24, 2048, 0.8),
        (90, 80, 8192, 0.9),
        (100, 180, 16384, 0.956),
    ],
)
def test_sizes_follow_the_memory_and_determinism_turns_nothing_off(chip, memory, chunk, fraction):
    args, _ = resolved(FLAG, chip=chip, memory=memory)
    assert (args.chunked_prefill_size, args.mem_fraction_static, args.context_length) == (
        chunk,
        fraction,
        163840,
    )
    assert (args.device, args.disable_cuda_graph) == (("cuda", False) if chip else ("cpu", True))
    assert not (args.disable_radix_cache or args.disable_overlap_schedule)


@pytest.mark.parametrize("chip", CHIPS)
def test_what_is_set_stays_so_that_other_ranks_resolve_to_the_same(chip):
    args, _ = resolved(
        "--chunked-prefill-size -1 --max-running-requests 3 --context-length 99", chip=chip
    )
    assert (args.chunked_prefill_size, args.max_running_requests, args.context_length) == (
        -1,
        3,
        99,
    )
    assert (
        resolve(args, parse_config(V2_LITE), Hardware(chip, GIB, {args.attention_backend: "1"}))[0]
        == args
    )


def test_the_command_line_has_the_defaults_of_the_engine_and_sglangs_short_forms():
    assert parse_args(["--model", "m", "--tp", "2"]) == ServerArgs("m", tp_size=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("chunked_prefill_size", 0),
        ("chunked_prefill_size", -2),
        ("port", 65536),
        ("port", "80"),
        ("tp_size", True),
        ("mem_fraction_static", float("nan")),
        ("dtype", "int8"),
        ("disable_radix_cache", "false"),
        ("host", None),
        ("json_model_override_args", "{"),
        ("json_model_override_args", "[]"),
    ],
)
def test_a_bad_flag_is_refused_by_name(name, value):
    with pytest.raises(StartupError, match="--" + name.replace("_", "-")):
        ServerArgs("unused", **{name: value})
