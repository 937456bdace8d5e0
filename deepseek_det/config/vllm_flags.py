"""vLLM's common flags, and the flags of this server that do their jobs."""

from .sglang_flags import Rule

VLLM_IGNORED = (
    Rule(
        """enable-prefix-caching enable-chunked-prefill enable-auto-tool-choice async-scheduling
        disable-log-requests no-enable-log-requests""",
        "it is vLLM's flag for what is always so here",
    ),
    Rule(
        "block-size compilation-config distributed-executor-backend all2all-backend swap-space",
        "it tunes a part of vLLM that this server does not have",
    ),
)

# These take the same values under both names.
_RENAMED = {
    "max-model-len": "--context-length",
    "max-num-seqs": "--max-running-requests",
    "max-num-batched-tokens": "--chunked-prefill-size",
    "gpu-memory-utilization": "--mem-fraction-static",
    "seed": "--random-seed",
    "enforce-eager": "--disable-cuda-graph",
    "no-enable-prefix-caching": "--disable-radix-cache",
    "no-async-scheduling": "--disable-overlap-schedule",
    "hf-overrides": "--json-model-override-args",
    "override-generation-config": "--preferred-sampling-params",
    "enable-sleep-mode": "--enable-memory-saver",
    "-tp": "--tp-size",
}
_ADVICE = {
    "enable-expert-parallel -ep": "--ep-size N",
    "-dp data-parallel-size-local": "--dp-size N with --enable-dp-attention, within --tp-size",
    "no-enable-chunked-prefill": "--chunked-prefill-size -1",
    "speculative-config": "--speculative-algorithm and --speculative-num-steps",
    "generation-config": "--sampling-defaults",
    "master-addr master-port data-parallel-address": "--dist-init-addr HOST:PORT",
    "headless": "--node-rank",
    "num-gpu-blocks-override kv-cache-memory-bytes": "--max-total-tokens",
}
VLLM_REFUSED = (
    *(Rule(name, f"it is vLLM's; use {ours}", instead=ours) for name, ours in _RENAMED.items()),
    *(Rule(names, f"it is vLLM's; use {advice}") for names, advice in _ADVICE.items()),
)
