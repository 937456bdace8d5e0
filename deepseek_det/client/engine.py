"""`Engine` offers the server's behaviour as a Python object."""

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, TypeVar

from ..config.server_args import ServerArgs
from ..engine import calls
from ..errors import EngineError, RequestError, StartupError
from ..generation.native_reply import GenerateRenderer, as_plain
from ..generation.native_request import OPTIONS
from ..generation.protocol import Body
from ..logs import configure_logging
from ..tracing.records import Trace
from . import control_bodies as bodies
from .client import Client
from .info import server_info
from .ipc import ThreadLink
from .submission import Submission

T = TypeVar("T")
Result = dict[str, Any]


class Engine:
    """An engine in this process. The constructor takes the server's flags in snake case.

    Several threads may call it, and their requests share batches.
    """

    def __init__(self, model_path: str | os.PathLike[str], **flags: Any) -> None:
        flags = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in flags.items()
        }
        args = ServerArgs(os.fspath(model_path), **{"log_level": "warning", **flags})
        if args.transcript_dir:
            raise StartupError("transcript_dir: only the HTTP server records its answers")
        configure_logging(args.log_level)
        self._client = Client(args, ThreadLink)
        self._loop = asyncio.new_event_loop()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        atexit.register(self.shutdown)
        try:
            self._submit(self._client.start()).result()
        except BaseException:
            self.shutdown()
            raise

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:  # work that reached the loop during a shutdown would never run
            if self._loop.is_closed():
                work.close()
                raise EngineError("the engine was shut down")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this aborts the requests

    def _call(self, asked: calls.AnyQuery | calls.AnyControl) -> None:
        self._run(self._client.call(asked))

    def _checked_call(
        self, record: type[calls.AnyControl], kind: type[Body], **fields: Any
    ) -> None:
        self._call(record(**kind.read(fields).model_dump()))

    async def _start(self, body: Result) -> Any:
        renderer, submission = await self._client.submit(
            body, partial(GenerateRenderer, self._client.builder)
        )
        if renderer.is_streamed:
            events = _events(renderer, submission)
            await anext(events)
            return events
        with submission:
            return await submission.whole(renderer, as_plain)

    def generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: Result | list[Result] | None = None,
        input_ids: list[int] | list[list[int]] | None = None,
        **options: Any,
    ) -> Any:
        """Answer as /generate does: with a dict, a list of them, or an iterator if streamed.

        `options` are the other fields of /generate, such as `return_logprob`.
        """
        result = self._run(self._start(_body(prompt, sampling_params, input_ids, options)))
        return self._iterate(result) if options.get("stream") else result

    async def async_generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: Result | list[Result] | None = None,
        input_ids: list[int] | list[list[int]] | None = None,
        **options: Any,
    ) -> Any:
        """Do what `generate` does, from any event loop. A stream is an async iterator."""
        result = await asyncio.wrap_future(
            self._submit(self._start(_body(prompt, sampling_params, input_ids, options)))
        )
        return self._async_iterate(result) if options.get("stream") else result

    # An abandoned stream is closed by the loop's finalizer, which aborts its requests.
    def _iterate(self, events: AsyncIterator[Result]) -> Iterator[Result]:
        while (event := self._run(_next(events))) is not None:
            yield event

    async def _async_iterate(self, events: AsyncIterator[Result]) -> AsyncIterator[Result]:
        while (event := await asyncio.wrap_future(self._submit(_next(events)))) is not None:
            yield event

    @property
    def fingerprint(self) -> str:
        return self._client.ready.fingerprint

    def flush_cache(self) -> None:
        """Forget every cached prefix. Raises RequestError while requests are running."""
        self._call(calls.FlushCache())

    def reset_sample_counts(self) -> None:
        """Start the samples of requests without a seed from the first again, as a restart does."""
        self._client.sample_counts.reset()

    def update_weights_from_tensor(
        self,
        named_tensors: Iterable[tuple[str, Any]] | Mapping[str, Any],
        *,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
        partial: bool = False,
    ) -> None:
        """Copy in new weights, such as a `state_dict()`, once the earlier requests have finished.

        They must be the whole model, or one bucket of it during a pause.
        With `partial`, the rest keeps its values.
        """
        from ..weights.tensor_source import gathered  # imports torch

        pairs = gathered(named_tensors)
        options = {
            "weight_version": weight_version,
            "abort_all_requests": abort_all_requests,
            "partial": partial,
        }
        checked = bodies.TensorUpdateOptions.read(options).model_dump()
        self._call(calls.UpdateFromTensors(pairs, **checked))

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        load_format: str | None = None,
        *,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> None:
        """Copy in another checkpoint of the same model, once the earlier requests have finished."""
        options = {"weight_version": weight_version, "abort_all_requests": abort_all_requests}
        path = os.fspath(model_path)
        # The other ranks have not followed this process's changes of directory.
        if os.path.isdir(path):
            path = os.path.abspath(path)
        fields = {"model_path": path, "load_format": load_format, **options}
        self._checked_call(calls.UpdateFromDisk, bodies.UpdateWeightsRequest, **fields)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = bodies.DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> None:
        """Join the torch.distributed group whose rank 0, a trainer, will broadcast weights."""
        self._checked_call(
            calls.JoinGroup,
            bodies.JoinGroupRequest,
            master_address=master_address,
            master_port=master_port,
            rank_offset=rank_offset,
            world_size=world_size,
            group_name=group_name,
            backend=backend,
        )

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        group_name: str = bodies.DEFAULT_GROUP,
        flush_cache: bool = True,
        *,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
        partial: bool = False,
    ) -> None:
        """Replace these tensors with what the trainer broadcasts, one by one.

        Requests wait until the whole model has come. With `partial`, the rest keeps its values.
        """
        self._checked_call(
            calls.UpdateFromGroup,
            bodies.DistributedUpdateRequest,
            names=names,
            dtypes=dtypes,
            shapes=shapes,
            group_name=group_name,
            flush_cache=flush_cache,
            weight_version=weight_version,
            abort_all_requests=abort_all_requests,
            partial=partial,
        )

    def destroy_weights_update_group(self, group_name: str = bodies.DEFAULT_GROUP) -> None:
        self._checked_call(calls.LeaveGroup, bodies.GroupRequest, group_name=group_name)

    def abort_request(self, rid: str = "", abort_all: bool = False) -> None:
        """End the requests whose ids start with `rid`, or all. Each returns with what it has."""
        if not isinstance(rid, str) or not (rid or abort_all):
            raise RequestError("rid must be a string that is not empty, unless abort_all is true")

        async def abort() -> None:
            self._client.abort("" if abort_all else rid)

        self._run(abort())

    def pause_generation(self, mode: str | None = None) -> None:
        """Hold requests back until `continue_generation`.

        The earlier ones finish first (`drain`), end at once (`abort`), or wait too (`retract`,
        `in_place`). The default is the flag `default_pause_mode`.
        """
        self._run(self._client.pause(bodies.PauseRequest.read({"mode": mode}).mode))

    def continue_generation(self) -> None:
        """End a pause.

        Raises RequestError, and stays paused, if the buckets sent so far are not the whole model.
        """
        self._call(calls.ContinueGeneration())

    def release_memory_occupation(
        self, tags: Sequence[str] | None = None, *, discard_weights: bool = False
    ) -> None:
        """Free the KV pool and the CUDA graphs, once the earlier requests have finished.

        Later ones wait. With the tag `weights`, those move to the host. With `discard_weights`
        they are dropped instead, and nothing is served until a whole update has come.
        """
        self._checked_call(
            calls.ReleaseMemory, bodies.ReleaseRequest, tags=tags, discard_weights=discard_weights
        )

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Take back the memory that `tags` names, or all of it.

        Raises RequestError, and may be called again, if too little is free.
        """
        self._checked_call(calls.ResumeMemory, bodies.MemoryRequest, tags=tags)

    def trace(
        self, input_ids: Sequence[int], positions: Sequence[int] = (), operation: str | None = None
    ) -> Trace:
        """Hash every operation's value for each token, as /trace does. `locate` calls this."""
        fields = {"input_ids": input_ids, "positions": positions, "operation": operation}
        return self._run(self._client.trace(bodies.TraceRequest.read(fields)))

    def weight_digests(self, names: Sequence[str]) -> dict[str, str]:
        """Hash the named tensors as they are in memory."""
        return self._run(self._client.weight_digests(bodies.DigestsRequest.read({"names": names})))

    def get_server_info(self) -> Result:
        return self._run(server_info(self._client))

    def shutdown(self) -> None:
        """Stop the engine and free its memory. Unfinished requests raise EngineError."""

        async def close() -> None:
            self._client.close()
            await asyncio.gather(
                *asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True
            )
            await self._loop.shutdown_asyncgens()
            await self._loop.shutdown_default_executor()

        with self._lock:
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(close(), self._loop).result()
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()
        atexit.unregister(self.shutdown)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def _body(
    prompt: Any, sampling_params: Any, input_ids: Any, options: dict[str, Any]
) -> dict[str, Any]:
    if unknown := options.keys() - OPTIONS:
        raise TypeError(f"generate() got an unexpected keyword argument {min(unknown)!r}")
    return {"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids, **options}


async def _events(renderer: GenerateRenderer, submission: Submission) -> AsyncIterator[Result]:
    """Yield one empty item, then the events. After that item, dropping the stream aborts it."""
    with submission:
        yield {}
        async for batches in submission.stream(renderer, as_plain):
            for batch in batches:
                for event in batch:
                    yield event


async def _next(events: AsyncIterator[Result]) -> Result | None:
    return await anext(events, None)
