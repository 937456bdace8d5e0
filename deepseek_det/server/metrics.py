"""Prometheus metrics, under SGLang's names so that its dashboards work."""

import time
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ..engine.messages import Update
from ..frontend.answer import Answer
from ..frontend.client import Client

SECONDS = [float(f"{step}e{power}") for power in range(-3, 4) for step in (1, 2, 5)]
GAUGES = {
    "num_running_reqs": "Requests that are running.",
    "num_queue_reqs": "Requests that are waiting.",
    "num_used_tokens": "KV slots that running requests hold.",
    "token_usage": "The share of the KV pool that running requests hold.",
    "gen_throughput": "Tokens generated per second.",
    "cache_hit_rate": "The share of all prompt tokens that came from the radix cache.",
    "num_retracted_reqs": "Preemptions suffered by the requests that have ended.",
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
    """A `Client`'s observer. Each sample of each prompt counts as a request."""

    def __init__(self, client: Client) -> None:
        self._client, self._registry = client, CollectorRegistry()
        self._prompt_tokens = self._cached_tokens = 0

        def made(kind: Any, helps: dict[str, str], **options: Any) -> dict[str, Any]:
            options |= {"labelnames": ["model_name"], "registry": self._registry}
            return {name: kind(f"sglang:{name}", helps[name], **options).labels(client.model_name) for name in helps}

        self._series = made(Gauge, GAUGES) | made(Counter, COUNTERS) | made(Histogram, HISTOGRAMS, buckets=SECONDS)

    def updating(self, answer: Answer, update: Update) -> None:
        if answer.question.job.incremental and update.token_ids:  # any other job reports only once, at its end
            name = "inter_token_latency_seconds" if answer.token_ids else "time_to_first_token_seconds"
            self._series[name].observe(time.perf_counter() - answer.updated)

    def ended(self, answer: Answer) -> None:
        series, prompt = self._series, len(answer.question.job.prompt)
        self._prompt_tokens += prompt
        self._cached_tokens += answer.last.cached_tokens
        series["num_requests_total"].inc()
        series["prompt_tokens_total"].inc(prompt)
        series["generation_tokens_total"].inc(len(answer.token_ids))
        series["cached_tokens_total"].inc(answer.last.cached_tokens)
        series["num_retracted_reqs"].inc(answer.last.retractions)
        series["cache_hit_rate"].set(self._cached_tokens / self._prompt_tokens)
        if answer.finish_reason is None or answer.finish_reason["type"] == "abort":
            series["num_aborted_requests_total"].inc()
        else:
            series["e2e_request_latency_seconds"].observe(answer.updated - answer.started)

    async def page(self) -> bytes:
        load = await self._client.call("load")
        self._series["num_running_reqs"].set(load["running"])
        self._series["num_queue_reqs"].set(load["waiting"])
        self._series["num_used_tokens"].set(load["used_tokens"])
        self._series["token_usage"].set(load["used_tokens"] / self._client.ready.max_total_tokens)
        self._series["gen_throughput"].set(load["throughput"])
        return generate_latest(self._registry)


def add_routes(app: FastAPI, client: Client) -> None:
    client.observer = observer = Metrics(client)

    @app.get("/metrics")
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(await observer.page(), media_type=CONTENT_TYPE_LATEST)
