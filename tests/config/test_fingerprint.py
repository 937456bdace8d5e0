"""The fingerprint moves with all that may change bits, and with nothing else."""

from dataclasses import fields, is_dataclass, replace

import pytest

from deepseek_det import version
from deepseek_det.config.fingerprint import fingerprint, fingerprint_parts
from deepseek_det.config.hardware import Hardware, detect_hardware
from deepseek_det.config.resolution import GIB, resolve
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.models.families import parse_config
from deepseek_det.models.synthetic import CONFIGS

from ..models.shapes import V3

LIBRARIES = {"torch": "2.11.0", "triton": "3.6.0", "fa3": "0.4.2", "flashinfer": "0.6.8"}
GPU = Hardware(90, 80 * GIB, LIBRARIES)
CPU = Hardware(None, 16 * GIB, LIBRARIES, "GenuineIntel AVX512")
LONGROPE = {
    "type": "longrope",
    "original_max_position_embeddings": 4096,
    "short_factor": [1] * 32,
    "long_factor": [2] * 32,
}


def parts(config=None, hardware=GPU, **flags):
    model = parse_config(V3 | (config or {}))
    args = {"enable_deterministic_inference": True} | flags
    return fingerprint_parts(
        resolve(ServerArgs("unused", **args), model, hardware)[0], model, hardware
    )


def newer(hardware, library):
    return replace(hardware, libraries=LIBRARIES | {library: "99"})


@pytest.mark.parametrize(
    ("base", "change", "moved"),
    [
        ({}, {"enable_deterministic_inference": False}, "deterministic"),
        ({}, {"dtype": "float16"}, "dtype"),
        ({}, {"attention_backend": "triton"}, "attention_backend libraries"),
        ({}, {"config": {"rms_norm_eps": 1e-3}}, "model"),
        ({}, {"config": {"routed_scaling_factor": 2.0}}, "model"),
        ({}, {"config": {"rope_theta": 5e4}}, "rope"),
        ({}, {"config": {"rope_interleave": False}}, "rope"),
        ({}, {"config": {"quantization_config": None}}, "model quantization"),
        (
            {},
            {"config": {"quantization_config": V3["quantization_config"] | {"scale_fmt": "ue8m0"}}},
            "model",
        ),
        ({"config": {"rope_scaling": LONGROPE}}, {"context_length": 4096}, "rope"),
        *(
            ({}, {"hardware": newer(GPU, library)}, "libraries")
            for library in ("torch", "triton", "fa3")
        ),
        ({"attention_backend": "triton"}, {"hardware": replace(GPU, capability=100)}, "processor"),
        (
            {"attention_backend": "triton"},
            {"hardware": replace(GPU, capability=80)},
            "processor quantization",
        ),
        ({"hardware": CPU}, {"hardware": replace(CPU, cpu="GenuineIntel AVX2")}, "processor"),
        ({"hardware": CPU}, {"hardware": newer(CPU, "torch")}, "libraries"),
        # What must not move it:
        ({}, {"hardware": replace(GPU, memory=140 * GIB)}, ""),
        ({}, {"hardware": newer(GPU, "flashinfer")}, ""),
        ({"hardware": CPU}, {"hardware": newer(CPU, "triton")}, ""),
        (
            {},
            {"config": {"eos_token_id": 9, "model_type": "kimi_k2", "transformers_version": "9"}},
            "",
        ),
        (
            {},
            {
                "dtype": "bfloat16",
                "attention_backend": "fa3",
                "context_length": 99,
                "tp_size": 8,
                "port": 1,
            },
            "",
        ),
        (
            {},
            {
                "chunked_prefill_size": 7,
                "max_total_tokens": 99,
                "max_running_requests": 1,
                "fresh_seeds": True,
            },
            "",
        ),
        (
            {},
            {
                "disable_radix_cache": True,
                "disable_cuda_graph": True,
                "disable_overlap_schedule": True,
            },
            "",
        ),
    ],
)
def test_a_change_moves_exactly_its_parts(base, change, moved):
    before = parts(**base)
    after = parts(**base | change)
    assert {name for name in before if before[name] != after[name]} == set(moved.split())
    assert (fingerprint(before) != fingerprint(after)) == bool(moved)


def test_the_numerics_version_moves_it(monkeypatch):
    before = fingerprint(parts())
    monkeypatch.setattr(version, "NUMERICS_VERSION", version.NUMERICS_VERSION + 1)
    assert fingerprint(parts()) != before


@pytest.mark.parametrize(
    ("name", "value"), [("MKL_CBWR", "COMPATIBLE"), ("ONEDNN_MAX_CPU_ISA", "AVX2")]
)
def test_a_variable_that_picks_other_blas_code_moves_it(monkeypatch, name, value):
    monkeypatch.delenv(name, raising=False)
    before = parts(hardware=detect_hardware("cpu"))
    monkeypatch.setenv(name, value)
    added = set(parts(hardware=detect_hardware("cpu"))["processor"].split()) - set(
        before["processor"].split()
    )
    assert added == {f"{name}={value}"}


def with_each_field_changed(record):
    """(a field's name, the record with another value in it), for every field that is compared."""
    for field in fields(record):
        value = getattr(record, field.name)
        if not field.compare or value is None:
            continue
        if is_dataclass(value):
            inner = with_each_field_changed(value)
            yield from ((name, replace(record, **{field.name: other})) for name, other in inner)
        elif isinstance(value, str | tuple):
            yield field.name, replace(record, **{field.name: value * 2 or (1,)})
        else:
            other = not value if isinstance(value, bool) else value + 1
            yield field.name, replace(record, **{field.name: other})


@pytest.mark.parametrize("name", CONFIGS)
def test_the_description_leaves_out_no_field_of_a_config(name):
    config = parse_config(CONFIGS[name])
    args, _ = resolve(ServerArgs("unused"), config, GPU)
    before = fingerprint_parts(args, config, GPU)
    unseen = [
        field
        for field, other in with_each_field_changed(config)
        if fingerprint_parts(args, other, GPU) == before
    ]
    assert unseen == ["short_context"]  # it only chooses between longrope's frequencies
