"""The Ray actor that holds one replica's `Engine`, and answers the calls that verl makes on it."""

import asyncio
from asyncio import to_thread
from typing import Any

import torch
from verl.workers.rollout.replica import TokenOutput

from deepseek_det import Engine
from deepseek_det.errors import EngineError

from ..trainer.shared_buckets import BucketReader, SharedBucket
from . import NAME
from .settings import refuse, request_params

ABORT_INTERVAL = 0.01  # seconds


def server_name(replica_rank: int) -> str:
    return f"{NAME}_server_{replica_rank}"


def _memory_fraction(device: str, share: float) -> float:
    """Give the engine a share of the free memory. Its own flag counts the trainer's memory too."""
    if device != "cuda":
        return share
    free, total = torch.cuda.mem_get_info()
    return 1 - (1 - share) * free / total


class EngineServer:
    """The engine's controls block, so they run in threads, beside the requests."""

    def __init__(self, rollout: Any, flags: dict[str, Any]) -> None:
        self._rollout = rollout
        fraction = _memory_fraction(flags["device"], rollout.gpu_memory_utilization)
        flags = {"mem_fraction_static": fraction} | flags
        self._engine = Engine(**flags)
        self._info = self._engine.get_server_info()
        # The worker that sends the weights has the replica's first card.
        self._reader = BucketReader(torch.device(flags["device"], 0))
        self._step: int | None = None  # of the weights that are served
        self._in_engine = 0  # requests
        self._is_held = False  # from verl's abort until its resume
        self._rejects = False  # whether requests end at once meanwhile, or wait
        self._gate = asyncio.Condition()

    async def server_info(self) -> dict[str, Any]:
        return self._info

    async def generate(
        self,
        request_id: str,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        **media: Any,
    ) -> TokenOutput:
        refuse(
            {f"{name} is not supported: the engine takes text alone": media[name] for name in media}
        )
        async with self._gate:
            await self._gate.wait_for(lambda: self._rejects or not self._is_held)
        if self._rejects:
            extra = {"global_steps": self._step}
            return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields=extra)
        self._in_engine += 1
        try:
            answer = await self._engine.async_generate(
                input_ids=list(prompt_ids),
                sampling_params=request_params(
                    self._rollout, sampling_params, len(prompt_ids), self._info["context_length"]
                ),
                return_logprob=True,
                # Samples follow the salt, so a resumed run draws those of its step, not of step 0.
                cache_salt=f"step-{self._step}",
            )
        finally:
            self._in_engine -= 1
        meta = answer["meta_info"]
        is_aborted = meta["finish_reason"]["type"] == "abort"
        if is_aborted and not self._is_held:  # verl would send it again for ever
            raise EngineError(f"a rollout did not finish: {meta['finish_reason']['message']}")
        logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
        return TokenOutput(
            token_ids=answer["output_ids"],
            log_probs=logprobs if sampling_params.get("logprobs") else None,
            stop_reason="aborted" if is_aborted else "completed",
            extra_fields={"global_steps": self._step, "num_cached_tokens": meta["cached_tokens"]},
        )

    async def _set_gate(self, is_held: bool, rejects: bool) -> None:
        async with self._gate:
            self._is_held = is_held
            self._rejects = rejects
            self._gate.notify_all()

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """End the requests with what they have. Later ones wait for `resume_generation`.

        With `reject_request` they end at once instead, and verl sends them to another replica.
        """
        await self._set_gate(is_held=True, rejects=reject_request)
        while self._in_engine:  # a request that is still on its way misses an abort
            await to_thread(self._engine.abort_request, abort_all=True)
            await asyncio.sleep(ABORT_INTERVAL)

    async def resume_generation(self) -> None:
        await self._set_gate(is_held=False, rejects=False)

    async def _release(self, tags: list[str], **options: bool) -> None:
        if self._rollout.free_cache_engine:
            await to_thread(self._engine.release_memory_occupation, tags, **options)

    async def sleep(self) -> None:
        """verl sends all weights whenever it wakes a rollout, so the host keeps no copy."""
        await self._release(["kv_cache", "weights"], discard_weights=True)

    async def release_kv_cache(self) -> None:
        await self._release(["kv_cache"])

    async def wake_up(self, tags: list[str] | None = None) -> None:
        await to_thread(self._engine.resume_memory_occupation, tags)

    async def resume_kv_cache(self) -> None:
        await self.wake_up(["kv_cache"])

    async def clear_kv_cache(self) -> None:
        await to_thread(self._engine.flush_cache)

    async def begin_update(self) -> None:
        """Pause, so that the engine counts the buckets, and serves no mixture."""
        await to_thread(self._engine.pause_generation, "retract")

    async def load_bucket(self, bucket: SharedBucket, step: int | None) -> None:
        update = self._engine.update_weights_from_tensor
        await to_thread(update, self._reader.read(bucket), weight_version=f"step-{step}")

    async def end_update(self, step: int | None) -> None:
        self._reader.close()
        self._step = step
        self._engine.reset_sample_counts()
        await to_thread(self._engine.continue_generation)
