"""The plugin's switch, flags and checks, against a small stand-in for SGLang's hook registry."""

import pkgutil
import subprocess
import sys
import tomllib
from contextlib import suppress
from functools import partial
from importlib.metadata import EntryPoint
from types import ModuleType, SimpleNamespace

import pytest

from deepseek_det import EngineError, StartupError
from deepseek_det.config.hardware import Hardware
from deepseek_det.config.resolution import resolve
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.models.families import parse_config
from deepseek_det.models.synthetic import CONFIGS
from deepseek_det_patches.sglang_plugin import flags, install, register
from deepseek_det_patches.sglang_plugin.hooks import Hooks

from ..helpers import ROOT, child_environment


def sglang_flags(**changes):
    unset = dict.fromkeys(("device", *flags.BACKEND_FLAGS))
    return SimpleNamespace(**unset | {"enable_deterministic_inference": True} | changes)


class Registry:
    """Like SGLang's, it keeps quiet about a hook that it does not apply."""

    def __init__(self):
        self.waiting = {}
        self.skipped = set()

    def register(self, target, hook, kind):
        self.waiting[target] = hook

    def apply_hooks(self):
        while self.waiting:
            target, hook = self.waiting.popitem()
            owner, _, name = target.rpartition(".")
            if name not in self.skipped:
                setattr(
                    pkgutil.resolve_name(owner), name, partial(hook, pkgutil.resolve_name(target))
                )


@pytest.fixture
def sglang(monkeypatch):
    """The parts of 0.5.12 that a launcher uses, on a Blackwell GPU."""

    def module(name, **members):
        parent, _, child = name.rpartition(".")
        if parent and parent not in sys.modules:
            module(parent)
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(members)
        if parent:
            setattr(sys.modules[parent], child, sys.modules[name])

    def own_default(args):
        args.attention_backend = args.attention_backend or "trtllm_mla"

    server_args = SimpleNamespace(
        _handle_model_specific_adjustments=own_default, check_server_args=lambda args: None
    )
    registry = Registry()
    module("sglang.version", __version__="0.5.12.post1")
    module(
        "sglang.srt.plugins.hook_registry",
        HookRegistry=registry,
        HookType=SimpleNamespace(AROUND="around"),
    )
    module("sglang.srt.server_args", ServerArgs=server_args)
    module(f"sglang.srt.{install.INVARIANT}", enable_batch_invariant_mode=lambda: None)
    monkeypatch.setattr(flags, "gpu_capability", lambda: 100)
    monkeypatch.setenv("DEEPSEEK_DET_SGLANG", "1")
    return SimpleNamespace(registry=registry, server_args=server_args, module=module)


def default_backend(sglang):
    args = sglang_flags()
    sglang.server_args._handle_model_specific_adjustments(args)
    return args.attention_backend


def test_the_declared_entry_point_replaces_sglangs_default_backend(sglang):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
        "sglang.srt.plugins"
    ]
    assert default_backend(sglang) == "trtllm_mla"
    EntryPoint("deepseek_det", declared["deepseek_det"], "sglang.srt.plugins").load()()
    assert default_backend(sglang) == "triton"


@pytest.mark.parametrize("setting", ["", "0"])
def test_it_is_off_until_it_is_turned_on(sglang, monkeypatch, setting):
    monkeypatch.setenv("DEEPSEEK_DET_SGLANG", setting)
    register()
    assert default_backend(sglang) == "trtllm_mla"


def test_it_imports_no_torch_while_off_and_never_transformers():
    program = (
        "import sys; from deepseek_det_patches.sglang_plugin import register; register()\n"
        "print('torch' in sys.modules)\n"
        "import deepseek_det_patches.sglang_plugin.install; print('transformers' in sys.modules)"
    )
    environment = child_environment() | {"DEEPSEEK_DET_SGLANG": ""}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment).split() == [
        b"False",
        b"False",
    ]


def assert_stops(message):
    with pytest.raises(SystemExit, match=message), suppress(Exception):  # as SGLang's loader does
        register()


def test_a_misspelt_switch_stops_the_process(sglang, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_DET_SGLANG", "yes")
    assert_stops("must be 1 or 0, not 'yes'")


@pytest.mark.parametrize("version", ["0.5.11", "0.5.120", "0.5.13", "1.1.0", "1.01"])
def test_another_release_stops_the_process(sglang, version):
    sglang.module("sglang.version", __version__=version)
    assert_stops(f"0.5.12 and 1.0, and this is {version}")


def test_a_missing_target_stops_the_process(sglang):
    del sglang.server_args.check_server_args
    assert_stops("needs sglang.srt.server_args.ServerArgs.check_server_args")


def test_a_hook_that_sglang_skips_stops_the_process(sglang):
    sglang.registry.skipped.add("enable_batch_invariant_mode")
    assert_stops("enable_batch_invariant_mode did not take effect")


def test_a_hook_that_sglang_goes_around_is_an_error(sglang):
    sglang.module("sglang.srt.kernels", mm=lambda: "theirs")
    kernels = sys.modules["sglang.srt.kernels"]
    hooks = Hooks()
    stale = kernels.mm
    hooks.add({"kernels.mm": lambda original: "ours"})
    hooks.confirm("kernels.mm", kernels.mm)
    with pytest.raises(StartupError, match="kernels.mm is in place, but SGLang goes around it"):
        hooks.confirm("kernels.mm", stale)


def test_flags_that_were_resolved_before_the_plugin_loaded_are_still_checked(sglang):
    register()
    with pytest.raises(StartupError, match="--attention-backend trtllm_mla"):
        sglang.server_args.check_server_args(sglang_flags(attention_backend="trtllm_mla"))


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
@pytest.mark.parametrize("backend", [None, "fa3", "triton", "flashinfer"])
def test_the_backend_rule_is_the_servers(capability, backend):
    def outcome(choose):
        with suppress(StartupError):
            return choose()
        return "refused"

    sizes = {
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    model = parse_config(CONFIGS["v3"] | sizes)
    hardware = Hardware(capability, 80 * 2**30, dict.fromkeys(("triton", "fa3", "flashinfer"), "1"))
    args = ServerArgs("model", enable_deterministic_inference=True, attention_backend=backend)
    ours = outcome(
        lambda: flags.attention_backend(sglang_flags(attention_backend=backend), capability)
    )
    assert ours == outcome(lambda: resolve(args, model, hardware)[0].attention_backend)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"enable_deterministic_inference": False}, "add --enable-deterministic-inference"),
        (
            {"decode_attention_backend": "flashinfer"},
            "--decode-attention-backend flashinfer: FlashInfer splits",
        ),
        (
            {"attention_backend": "fa3", "prefill_attention_backend": "triton"},
            "the same attention backend",
        ),
        ({"attention_backend": "fa4"}, "only fa3 and triton"),
        ({"device": "cpu"}, "--device cpu"),
        ({"speculative_algorithm": "EAGLE"}, "--speculative-algorithm is refused"),
        ({"enable_torch_compile": True}, "--enable-torch-compile is refused"),
    ],
)
def test_a_flag_that_would_break_the_promises_is_refused_by_name(changes, message):
    with pytest.raises(StartupError, match=message):
        flags.attention_backend(sglang_flags(**changes), 90)


def test_a_method_other_than_mla_is_an_error(sglang):
    mla = SimpleNamespace(name="MLA")
    mha = SimpleNamespace(name="MHA_ONE_SHOT")
    rules = {"fa3": lambda layer, batch: mla, "triton": lambda layer, batch: mla}
    module, _, name = install.METHODS.rpartition(".")
    sglang.module(f"sglang.srt.{module}", **{name: SimpleNamespace(get_handler=rules.get)})
    install._confirm_mla_is_pinned()
    rules["triton"] = lambda layer, batch: mla if batch.prefix_length else mha
    with pytest.raises(StartupError, match="on triton it is chosen for each batch"):
        install._confirm_mla_is_pinned()
    assert install._only_mla(rules["triton"], None, SimpleNamespace(prefix_length=1)) is mla
    with pytest.raises(EngineError, match="SGLang chose MHA_ONE_SHOT"):
        install._only_mla(rules["triton"], None, SimpleNamespace(prefix_length=0))
