"""SGLang's flags that are not fields of `ServerArgs`, and what becomes of each.

A name may have wildcards. A whole name wins over a pattern, and an earlier pattern over a later.
"""

from typing import NamedTuple


class Rule(NamedTuple):
    names: str
    reason: str
    usual: str = ""  # values that ask for what happens anyway, with which a refused flag is taken
    instead: str = ""  # this server's flag for the same values


# The values of --attention-backend that name a kernel which this server does not have.
KERNEL_BACKENDS = (
    "nsa",
    "dsa",
    "dsv4",
    "compressed",
    "flashmla",
    "cutlass_mla",
    "trtllm_mla",
    "trtllm_mha",
    "fa4",
)

# Ignoring these changes neither an answer's meaning nor what the server can hold.
IGNORED = (
    Rule(
        """enable-torch-compile* torch-compile-max-bs enable-piecewise-cuda-graph piecewise-cuda-*
        cuda-graph-bs cuda-graph-bs-* cuda-graph-*-prefill cuda-graph-backend-* cuda-graph-config
        cuda-graph-prefill-* cuda-graph-persistence* context-bucket disable-cuda-graph-padding
        disable-prefill-cuda-graph enable-cudagraph-gc""",
        "one kind of CUDA graph serves every step; see --cuda-graph-max-bs",
    ),
    Rule(
        """sampling-backend grammar-backend moe-runner-backend *-gemm-backend triton-attention-*
        flashinfer-* disable-flashinfer-* enable-flashinfer-* enable-flashmla-* enable-fused-*
        enable-lean-attention *-shared-experts-fusion disable-chunked-prefix-cache
        disable-outlines-disk-cache *-gemm-runner-backend enable-*-megakernel
        enable-*-monokernel dsa-*-backend nsa-*-backend nsa-prefill nsa-decode dsa-triton-union
        enable-dsa-fused-indexer dsv4-* prefill-attention-backend decode-attention-backend""",
        "the kernels are this server's own",
    ),
    Rule(
        """disable-custom-all-reduce enable-nccl-nvls enable-symm-mem enable-torch-symm-mem
        enable-mscclpp enable-p2p-check pre-warm-nccl nccl-port dist-timeout *-allreduce-fusion*
        enable-two-batch-overlap enable-single-batch-overlap tbo-*""",
        "the ranks talk in one way",
    ),
    Rule(
        "moe-a2a-backend enable-deepep-moe deepep-*",
        "tokens reach their experts in one way, and only --ep-size says where those are",
    ),
    Rule(
        """speculative-dspark-* speculative-adaptive* speculative-attention-mode
        speculative-*-backend speculative-ngram-m* speculative-ngram-capacity""",
        "the server tunes its drafts itself, and no draft changes an answer",
    ),
    Rule("*-bounded-replay", "every prefill is exact"),
    Rule(
        "enable-dp-lm-head moe-dense-tp-size",
        "the head and the dense layers are always split within an attention group",
    ),
    Rule(
        """page-size max-prefill-tokens prefill-max-requests schedule-policy
        schedule-conservativeness num-continuous-decode-steps scheduler-recv-interval
        enable-mixed-chunk enable-dynamic-chunking prefill-decode-interval* enable-prefill-delayer
        prefill-delayer-* min-free-slots-delay retraction-policy shortest-prefill-* *uniboost-*
        radix-eviction-policy* radix-cache-backend disable-hybrid-swa-memory swa-*
        hybrid-kvcache-ratio strip-thinking-cache load-balance-method""",
        "the scheduler and the cache have one policy",
    ),
    Rule(
        """soft-watchdog-timeout sleep-on-idle gc-* numa-node skip-server-warmup
        warmups weight-loader-* model-loader-extra-config startup-weight-load-mode
        tokenizer-mode tokenizer-backend tokenizer-worker-num detokenizer-worker-num
        *dynamic-batch-tokenizer* *-tokenizer-batch-* batch-notify-size stream-interval""",
        "it tunes a part that this server does not have",
    ),
    Rule(
        """log-level-http log-requests* log-schedule-* uvicorn-* show-time-cost crash-dump-folder
        enable-request-time-stats-logging bucket-* *-tokens-buckets collect-tokens-histogram
        enable-metrics-for-all-schedulers enable-mfu-metrics tokenizer-metrics-*
        extra-metric-labels enable-layerwise-nvtx-marker""",
        "the log and /metrics have one form",
    ),
    Rule(
        """enable-cache-report enable-nan-detection disable-multimodal
        enable-deepseek-v4-fp4-indexer""",
        "it is always so",
    ),
)

LAYOUTS = "a layout is made of --tp-size, --dp-size with --enable-dp-attention, and --ep-size"

REFUSED = (
    Rule(
        "quantiz* modelopt-* torchao-config rl-quant-profile *-kv-cache-*dtype",
        "weights run as the checkpoint stores them",
    ),
    Rule(
        """pp pp-size pipeline-parallel-size attention-*-parallel-size attn-cp-size dcp-size
        decode-context-parallel-size moe-dp-size moe-data-parallel-size""",
        LAYOUTS,
        usual="1",
    ),
    Rule("enable-ep-moe", "set --ep-size to --tp-size instead"),
    Rule(
        """enable-dp-* ep-* eplb-* enable-eplb *elastic-e* max-ep-size init-expert-location
        *expert-distribution-* pp-* dcp-* cp-* enable-prefill-cp *dwdp-size *-attn-tp*
        *layernorm-sp* *-prefill-context-parallel *-prefill-cp-mode enable-dsa-cache-layer-split""",
        LAYOUTS,
    ),
    Rule(
        "disaggregation-mode",
        "one server both prefills and decodes; start replicas behind sglang-router",
        usual="null",
    ),
    Rule(
        "disaggregation-* num-reserved-decode-tokens mooncake-* *pdmux*",
        "one server both prefills and decodes; start replicas behind sglang-router",
    ),
    Rule("speculative-accept-threshold-*", "a draft is kept only if it is exact", usual="1 1.0"),
    Rule(
        "speculative-* decoupled-spec-* enable-multi-layer-eagle",
        "this way of drafting is not implemented",
    ),
    Rule("rl-on-policy-target", "use --enable-deterministic-inference and patch the trainer"),
    Rule("enable-fp32-lm-head enable-tf32-matmul", "the arithmetic is fixed by --dtype"),
    Rule(
        """enable-hierarchical-cache *hicache* *lmcache* *flexkv* cpu-offload-gb offload-* kt-*
        *paged-experts*""",
        "weights and the KV cache stay on the device; raise --tp-size for more room",
    ),
    Rule("*lora*", "there are no adapters; merge them into the checkpoint"),
    Rule("enable-multimodal mm-* *-mm-* *media* is-embedding asr-*", "only text is generated"),
    Rule(
        "dsa-* nsa-* *indexer* *hisparse* *double-sparsity ds-*",
        "attention is sparse only as the model's config says, and in the type of --dtype",
    ),
    Rule("ssl-* enable-ssl-refresh enable-http2 http2-* grpc-*", "put a proxy in front for that"),
    Rule("tool-server", "the server runs no tools; the client sends function tools and runs them"),
    Rule("enable-response-store", "nothing is stored; send the whole conversation"),
    Rule("allow-auto-truncate", "a prompt that does not fit is refused, and never cut"),
    Rule("*priority*", "requests are served in their order of arrival"),
    Rule("constrained-json-*", "the white space in JSON has one bound"),
    Rule("default-chat-template-kwargs", "send chat_template_kwargs, or edit a --chat-template"),
    Rule(
        "stream-output",
        "use --incremental-streaming-output",
        instead="--incremental-streaming-output",
    ),
    Rule("gpu-id-step", "choose the GPUs with CUDA_VISIBLE_DEVICES", usual="1"),
    Rule("download-dir", "set HF_HUB_CACHE"),
    Rule("model-impl", "the models are this server's own", usual="auto sglang"),
    Rule(
        "completion-template hf-chat-template-name trust-request-chat-template",
        "there is one template; see --chat-template",
    ),
    Rule("return-input-ids return-output-ids", "send return_token_ids"),
    Rule("stream-response-default-include-usage", "send stream_options.include_usage"),
    Rule(
        "enable-custom-logit-processor *hidden-state* *watermark* enable-strict-thinking",
        "no request can ask for that",
    ),
    Rule("*mamba* linear-* dllm-*", "no model that is served has that"),
    Rule("*engram*", "the server places the Engram tables itself"),
    Rule(
        "enable-trace otlp-* trace-modules export-metrics-* *forward-pass-metrics* kv-events-*",
        "see --enable-metrics",
    ),
    Rule(
        "remote-instance-* checkpoint-* weight-cache-* custom-weight-loader",
        "weights come from --model-path, or from a weight update",
    ),
)
