"""Prometheus metrics, under SGLang's names so that its dashboards work."""

import time
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)

from ..client.client import Client
from ..generation.request_output import RequestOutput
from ..scheduler.request import OutputDelta

SECONDS = [float(f"{step}e{power}") for power in range(-3, 4) for step in (1, 2, 5)]
GAUGES = {
    "num_running_reqs": "Requests that are running.",
    "num_queue_reqs": "Requests that are waiting.",
    "num_used_tokens": "KV slots that running requests hold.",
    "token_usage": "The share of the KV pool that running requests hold.",
    "gen_throughput": "Tokens generated per second.",
    "cache_hit_rate": "The share of all prompt tokens that came from the radix cache.",
    "num_retracted_reqs": "Preemptions suffered by the requests that have ended.",
    "spec_accept_length": "Tokens per decode step, of the requests that have ended.",
    "spec_accept_rate": "The share of their drafts that was accepted.",
}
COUNTERS = {
    "prompt_tokens_total": "Prompt tokens of the requests that have ended.",
    "generation_tokens_total": "Output tokens of the requests that have ended.",
    "cached_tokens_total": "Prompt tokens that came from the radix cache.",
    "num_requests_total": "Requests that have ended.",
    "num_aborted_requests_total": "Requests that were aborted, abandoned or failed.",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "For requests that stream or have stop strings.",
    "inter_token_latency_seconds": "For requests that stream or have stop strings.",
    "e2e_request_latency_seconds": "From a request's arrival to its last token.",
}


class Metrics:
    """Observes a `Client`, and counts each sample of each prompt as a request."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._registry = CollectorRegistry()
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._decode_steps = 0
        self._proposed_drafts = 0
        self._accepted_drafts = 0

        def made(kind: Any, helps: dict[str, str], **options: Any) -> dict[str, Any]:
            options |= {"labelnames": ["model_name"], "registry": self._registry}
            return {
                name: kind(f"sglang:{name}", helps[name], **options).labels(client.args.model_name)
                for name in helps
            }

        self._series = (
            made(Gauge, GAUGES)
            | made(Counter, COUNTERS)
            | made(Histogram, HISTOGRAMS, buckets=SECONDS)
        )

    def receiving(self, output: RequestOutput, delta: OutputDelta) -> None:
        # A request that is not incremental gets one delta, at its end.
        if output.request.incremental and delta.token_ids:
            name = (
                "inter_token_latency_seconds" if output.token_ids else "time_to_first_token_seconds"
            )
            self._series[name].observe(time.perf_counter() - output.last_heard)

    def ended(self, output: RequestOutput) -> None:
        series = self._series
        prompt = len(output.request.prompt)
        self._prompt_tokens += prompt
        self._cached_tokens += output.last_delta.cached_tokens
        series["num_requests_total"].inc()
        series["prompt_tokens_total"].inc(prompt)
        series["generation_tokens_total"].inc(len(output.token_ids))
        series["cached_tokens_total"].inc(output.last_delta.cached_tokens)
        series["num_retracted_reqs"].inc(output.last_delta.retractions)
        series["cache_hit_rate"].set(self._cached_tokens / self._prompt_tokens)
        self._decode_steps += output.decode_steps
        self._proposed_drafts += output.last_delta.proposed_drafts
        self._accepted_drafts += output.last_delta.accepted_drafts
        if self._proposed_drafts:
            series["spec_accept_length"].set(1 + self._accepted_drafts / self._decode_steps)
            series["spec_accept_rate"].set(self._accepted_drafts / self._proposed_drafts)
        if output.finish_reason is None or output.finish_reason["type"] == "abort":
            series["num_aborted_requests_total"].inc()
        else:
            series["e2e_request_latency_seconds"].observe(output.last_heard - output.started)

    async def page(self) -> bytes:
        load = await self._client.load()
        self._series["num_running_reqs"].set(load["running"])
        self._series["num_queue_reqs"].set(load["waiting"])
        self._series["num_used_tokens"].set(load["used_tokens"])
        ready = self._client.ready
        capacity = ready.max_total_tokens * ready.args.dp_size
        self._series["token_usage"].set(load["used_tokens"] / capacity)
        self._series["gen_throughput"].set(load["throughput"])
        return generate_latest(self._registry)


def add_routes(app: FastAPI, client: Client) -> None:
    client.observer = observer = Metrics(client)

    @app.get("/metrics")
    async def metrics() -> Response:
        """Report the metrics in Prometheus's text format."""
        return Response(await observer.page(), media_type=CONTENT_TYPE_LATEST)
