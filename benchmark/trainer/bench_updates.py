"""Time an update of an engine on the trainer's card, against the card's copy bandwidth.

    python -m benchmark.trainer.bench_updates CHECKPOINT

A rate counts the bytes that the engine is given, as the plain copy's does. The time runs from the
pause to the continue, and includes quantizing the masters.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from deepseek_det_patches import (
    merged_weights,
    patch_model,
)
from deepseek_det_patches.trainer.shared_buckets import (
    BucketReader,
    BucketWriter,
    SharedBucket,
    Wait,
)
from deepseek_det_patches.trainer.updates import buckets

from .common import (
    Parts,
    argument_parser,
    milliseconds,
    run,
    say,
    send,
    start_engine,
)

FLAGS = {"disable_cuda_graph": True, "max_running_requests": 1, "max_total_tokens": 1024}
Send = Callable[[Any], None]  # a model's weights


@contextmanager
def engine_here(args: argparse.Namespace) -> Iterator[Send]:
    with start_engine(args, args.backends[0], **FLAGS) as engine:
        yield lambda model: send(
            engine, buckets(merged_weights(model), args.bucket_megabytes * 2**20)
        )


def serve(args: argparse.Namespace, pipe: Connection) -> None:
    """Stand in for the verl plug-in's actor, whose calls run in threads. None ends an update."""
    reader = BucketReader(torch.device(args.device, 0))

    def reply(load: Future[None]) -> None:
        pipe.send(load.exception())

    with (
        start_engine(args, args.backends[0], **FLAGS) as engine,
        ThreadPoolExecutor(2) as loaders,
        ThreadPoolExecutor(1) as in_order,
    ):
        update = partial(engine.update_weights_from_tensor, weight_version="new")
        while bucket := pipe.recv():
            engine.pause_generation("retract")
            while bucket:
                in_order.submit(reply, loaders.submit(update, reader.read(bucket)))
                bucket = pipe.recv()
            reader.close()
            engine.continue_generation()
            pipe.send(None)


@contextmanager
def engine_apart(args: argparse.Namespace) -> Iterator[Send]:
    pipe, other_end = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(args, other_end))
    process.start()
    other_end.close()

    def wait() -> None:
        if refusal := pipe.recv():
            raise refusal

    def call(message: SharedBucket | None) -> Wait:
        pipe.send(message)
        return wait

    def send_shared(model: Any) -> None:
        writer = BucketWriter(torch.device(args.device), args.bucket_megabytes * 2**20, call)
        for name, tensor in merged_weights(model, writer.allocate):
            writer.write(name, tensor)
        writer.finish()
        call(None)()

    try:
        yield send_shared
        pipe.send(None)
    finally:
        pipe.close()
        process.join()


def time_updates(model: Any, args: argparse.Namespace, start: Callable[..., Any]) -> bool:
    patch = patch_model(model, args.backends[0], quantize_like=args.quantize_like)
    with patch, start(args) as update:
        size = sum(tensor.nbytes for _, tensor in merged_weights(model))
        taken = milliseconds(partial(update, model), args.repeats)
        source, target = torch.ones(2, min(size, 2**30), dtype=torch.uint8, device=args.device)
        bandwidth = source.nbytes / milliseconds(partial(target.copy_, source), args.repeats)
    say(f"  {size / 1e9:.3g} GB of weights; a plain copy runs at {bandwidth / 1e6:.1f} GB/s")
    say(f"  {taken:.1f} ms, {size / taken / bandwidth:.3f} of the copy bandwidth")
    return True


def parse_args() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--bucket-megabytes", type=int, default=2048)
    return parser.parse_args()


def plan(model: Any, args: argparse.Namespace) -> Parts:
    return {
        "in the trainer's process, as with TRL": partial(time_updates, model, args, engine_here),
        "in another, as with verl but for Ray": partial(time_updates, model, args, engine_apart),
    }


if __name__ == "__main__":
    sys.exit(run(parse_args(), plan))
