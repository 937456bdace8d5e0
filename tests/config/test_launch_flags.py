"""Commands that were published for SGLang, with the flags that each must lose."""

import shlex

import pytest

from deepseek_det import StartupError, launch_server
from deepseek_det.config.hardware import detect_hardware
from deepseek_det.config.launch_flags import RULES, sort_flags
from deepseek_det.config.resolution import resolve
from deepseek_det.config.server_args import ServerArgs, parse_args
from deepseek_det.models.families import parse_config
from deepseek_det.models.synthetic import CONFIGS

V3 = "--model deepseek-ai/DeepSeek-V3 --tp 8"
R1 = "--model-path deepseek-ai/DeepSeek-R1-0528 --tp 8"
V31 = "--model deepseek-ai/DeepSeek-V3.1-Terminus --tp 8"
V32 = "--model deepseek-ai/DeepSeek-V3.2 --tp 8"
V32_PARSERS = "--tool-call-parser deepseekv32 --reasoning-parser deepseek-v3"
KIMI = "--model-path moonshotai/Kimi-K2-Instruct --trust-remote-code"
OPEN = "--host 0.0.0.0 --port 8000"
NODES = "--dist-init-addr 10.0.0.1:5000 --nnodes 2 --node-rank 0"
TEMPLATE = "--chat-template examples/chat_template/tool_chat_template_deepseek"
YARN = '{"rope_scaling":{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}}'
# From SGLang's docs and cookbook, and the repositories of DeepSeek-V2, R1, Kimi-K2 and Qwen3.
STARTING = [
    f"{V3} --trust-remote-code --port 30000",
    f"{V3} --trust-remote-code --enable-torch-compile --torch-compile-max-bs 8",
    f"--model-path deepseek-ai/DeepSeek-V3 --tp 16 {NODES} --trust-remote-code {OPEN}",
    f"{V3} --reasoning-parser deepseek-v3",
    f"{V3} --speculative-algorithm EAGLE --trust-remote-code",
    f"{V3} {OPEN} --mem-fraction-static 0.9 --tool-call-parser deepseekv3 {TEMPLATE}v3.jinja",
    f"{V3} --tool-call-parser deepseekv3 --reasoning-parser deepseek-v3 {TEMPLATE}v3.jinja {OPEN}",
    f"{R1} --reasoning-parser deepseek-r1",
    f"{R1} --reasoning-parser deepseek-r1 --tool-call-parser deepseekv3 {TEMPLATE}r1.jinja",
    f"{V31} --reasoning-parser deepseek-v3 {OPEN}",
    f"{V31} --tool-call-parser deepseekv31 --reasoning-parser deepseek-v3 {TEMPLATE}v31.jinja",
    f"{V32} {V32_PARSERS} {OPEN}",
    f"{V32} --tool-call-parser deepseekv31 --reasoning-parser deepseek-v3 {TEMPLATE}v32.jinja",
    f"{V32} --speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1 "
    f"--speculative-num-draft-tokens 4 {OPEN}",
    f"{V32} --page-size 128 --nsa-prefill-backend flashmla_sparse "
    f"--nsa-decode-backend flashmla_sparse --log-requests {V32_PARSERS}",
    "--model deepseek-ai/DeepSeek-R1-Distill-Qwen-32B --trust-remote-code --tp 2",
    "--model deepseek-ai/DeepSeek-V2-Chat --tp 8 --trust-remote-code",
    "--model deepseek-ai/DeepSeek-V2-Lite-Chat --trust-remote-code --enable-torch-compile",
    f"{KIMI} --tp 16 {NODES} --tool-call-parser kimi_k2",
    f"{KIMI} --tool-call-parser kimi_k2 --tp 8 {OPEN}",
    f"--model moonshotai/Kimi-K2-Thinking --reasoning-parser kimi_k2 --tp 8 {OPEN}",
    "--model openai/gpt-oss-120b --tool-call-parser gpt-oss --tp 8",
    "--model openai/gpt-oss-120b --reasoning-parser gpt-oss --tool-call-parser gpt-oss --tp 8",
    f"--model-path meta-llama/Llama-3.3-70B-Instruct --tool-call-parser llama3 --tp 1 {OPEN}",
    "--model-path Qwen/Qwen3-8B --tensor-parallel-size 4",
    "--model-path Qwen/Qwen3-8B --tool-call-parser qwen25",
    f"--model-path Qwen/Qwen3-8B --json-model-override-args '{YARN}' --context-length 131072",
    "--model-path Qwen/Qwen3-30B-A3B-Thinking-2507 --context-length 262144 "
    "--reasoning-parser deepseek-r1",
    "--model Qwen/Qwen3-235B-A22B-Thinking-2507 --reasoning-parser qwen3 --tool-call-parser qwen25",
    f"{V3} --ep 8 --dp 8 --enable-dp-attention {OPEN}",
    f"{V3} --dp 8 --enable-dp-attention --speculative-algorithm EAGLE --speculative-num-steps 3 "
    "--speculative-eagle-topk 1 --speculative-num-draft-tokens 4",
]
REFUSED = {
    "--model-path openai/gpt-oss-120b --speculative-algorithm EAGLE3 --tp 2 "
    "--speculative-draft-model-path lmsys/EAGLE3-gpt-oss-120b-bf16": "--speculative-algorithm",
    f"{V32} --enable-nsa-prefill-context-parallel --nsa-prefill-cp-mode round-robin-split "
    f"--kv-cache-dtype fp8_e4m3 --allow-auto-truncate {V32_PARSERS}": (
        "--enable-nsa-prefill-context-parallel --nsa-prefill-cp-mode --allow-auto-truncate"
    ),
    "--model deepseek-ai/DeepSeek-V2-Chat --tp 8 --trust-remote-code --quant fp8 "
    "--kv-cache-dtype fp8_e5m2": "--kv-cache-dtype",
    "--model meituan/DeepSeek-R1-Channel-INT8 --tp 32 --quantization w8a8_int8 --trust-remote "
    "--enable-torch-compile --torch-compile-max-bs 32": "--quantization",
    "--model-path openai/gpt-oss-120b --tool-server demo --tp 2": "--tool-server",
    f"{KIMI} --disaggregation-mode decode --tp-size 96 --dp-size 96 --enable-dp-attention "
    "--decode-log-interval 1 --enable-deepep-moe --disable-shared-experts-fusion "
    "--watchdog-timeout 1000000 --cuda-graph-bs 480 --ep-num-redundant-experts 96": (
        "--disaggregation-mode --ep-num-redundant-experts"
    ),
}


def named(lines):
    return [line.split()[0].rstrip(":") for line in lines]


@pytest.mark.parametrize("command", STARTING)
def test_a_published_command_parses(command):
    words = shlex.split(command)
    flags = sort_flags(words)
    assert not flags.refused and parse_args(flags.argv).model_path == words[1]


@pytest.mark.parametrize("command", REFUSED)
def test_a_published_command_for_what_is_not_here_is_told_each_flag(command):
    flags = sort_flags(shlex.split(command))
    assert named(flags.refused) == REFUSED[command].split()
    assert "no such flag" not in str(flags.refused)


def test_flags_that_only_tune_leave_the_others_as_they_are():
    tuning = (
        "--cuda-graph-bs 1 2 4 --attention-backend=nsa --stream-interval 9 --pp 1 --page-size 64 "
        "--moe-a2a-backend deepep --deepep-config {} --dsv4-attn-backend auto "
        "--enable-prefix-caching"
    )
    flags = sort_flags(
        f"--model m {tuning} --chunked-prefill-size -1 --mem-frac=0.5 --dp 1".split()
    )
    assert named(flags.ignored) == [word.split("=")[0] for word in tuning.split() if "--" in word]
    assert parse_args(flags.argv) == ServerArgs(
        "m", chunked_prefill_size=-1, mem_fraction_static=0.5
    )


def test_all_refusals_come_at_once_and_show_no_key(capsys):
    command = (
        "--model m --ssl-keyfile-password secret --attention-backend x --pp 2 --typo --api-k secret"
    )
    with pytest.raises(SystemExit) as stop:
        launch_server.main(command.split())
    lines = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and len(lines) == 5 and "secret" not in str(lines)
    assert "proxy" in lines[0] and "triton" in lines[1] and "--tp-size" in lines[2]
    assert lines[4].endswith(": deepseek-det serve --model m --api-key KEY")


def test_a_vllm_command_is_told_our_names_and_its_nearest_command_parses():
    command = "--model m -tp 8 --max-model-len=4096 --enforce-eager -ep --seed 3"
    flags = sort_flags(command.split())
    advice = [line.partition("use ")[2] for line in flags.refused]
    ours = ["--tp-size", "--context-length", "--disable-cuda-graph", "--ep-size N", "--random-seed"]
    assert advice == ours
    assert parse_args(flags.nearest) == ServerArgs(
        "m", tp_size=8, context_length=4096, disable_cuda_graph=True, random_seed=3
    )


def test_nccl_init_is_another_name_for_the_meeting_place():
    flags = sort_flags(["--model", "m", "--nccl-init", "10.0.0.1:5000"])
    assert parse_args(flags.argv).dist_init_addr == "10.0.0.1:5000"


@pytest.mark.parametrize(
    ("name", "flags", "is_taken"),
    [
        ("v3-fp8", {"quantization": "fp8"}, True),
        ("v3", {"quantization": "fp8"}, False),
        ("v32", {"kv_cache_dtype": "bf16"}, True),
        ("v32", {"kv_cache_dtype": "bfloat16", "dtype": "float32"}, False),
        ("v32-fp8", {"kv_cache_dtype": "fp8_e4m3"}, False),
        ("v4-fp4", {"kv_cache_dtype": "fp8_e4m3"}, True),
        ("v4-fp4", {"kv_cache_dtype": "bfloat16"}, False),
    ],
)
def test_a_format_is_taken_only_if_the_model_has_it(name, flags, is_taken):
    given = ServerArgs("m", **flags), parse_config(CONFIGS[name]), detect_hardware("cpu")
    if is_taken:
        assert any(line.endswith("so nothing changes") for line in resolve(*given)[1])
    else:
        with pytest.raises(StartupError, match="leave the flag out"):
            resolve(*given)


def test_no_flag_has_two_rules():
    names = [name for rule in RULES for name in rule.names.split()]
    assert len(names) == len(set(names))
