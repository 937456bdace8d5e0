"""A bucket holds its tensors until the engine has read it, while the writer fills the next."""

import random

import pytest
import torch

from deepseek_det import RequestError
from deepseek_det_patches.trainer.shared_buckets import BucketReader, BucketWriter
from deepseek_det_patches.trainer.updates import load_overlapped

CPU = torch.device("cpu")


class LateReader:
    """Reads each bucket only when the writer waits for it, which is as late as an engine can."""

    def __init__(self):
        self.reader = BucketReader(CPU)
        self.buckets = []
        self.unread = 0
        self.most_unread = 0

    def send(self, bucket):
        def wait():
            self.buckets.append({name: x.clone() for name, x in self.reader.read(bucket)})
            self.unread -= 1

        self.unread += 1
        self.most_unread = max(self.most_unread, self.unread)
        return wait


def written(tensors, most_bytes):
    engine = LateReader()
    writer = BucketWriter(CPU, most_bytes, engine.send)
    for name, tensor in tensors.items():
        writer.write(name, tensor)
    writer.finish()
    return engine


@pytest.mark.parametrize("most_bytes", [0, 3000, 2**14])
@pytest.mark.parametrize("seed", range(4))
def test_tensors_of_any_size_arrive_whole_and_with_their_scales(seed, most_bytes):
    draw = random.Random(seed)
    tensors = {}
    for index in range(60):
        for suffix in draw.choice([[""], ["", "_scale_inv"]]):
            shape = draw.choice([(), (3,), (7, 33), (2, 9, 50), (1500,), (index + 1, 300)])
            dtype = draw.choice([torch.uint8, torch.bfloat16, torch.int64])
            tensors[f"{index}.weight{suffix}"] = torch.randint(100, shape).to(dtype)
    buckets = written(tensors, most_bytes).buckets
    assert [name for bucket in buckets for name in bucket] == list(tensors)
    for bucket in buckets:
        for name, tensor in bucket.items():
            torch.testing.assert_close(tensor, tensors[name], rtol=0, atol=0)
            assert name.removesuffix("_scale_inv") in bucket


def test_the_writer_fills_a_second_bucket_while_the_first_is_unread():
    engine = written({str(index): torch.ones(256) for index in range(20)}, 4096)
    assert (len(engine.buckets), engine.most_unread) == (5, 2)


def test_a_refusal_reaches_the_writer():
    def refuse():
        raise RequestError("refused")

    writer = BucketWriter(CPU, 4096, lambda bucket: refuse)
    writer.write("weight", torch.ones(3))
    with pytest.raises(RequestError, match="refused"):
        writer.finish()


@pytest.mark.parametrize("refused", [0, 4])
def test_a_refusal_ends_the_buckets_for_an_engine_in_this_process(refused):
    loaded = []

    def load(bucket):
        if bucket == refused:
            raise RequestError("refused")
        loaded.append(bucket)

    with pytest.raises(RequestError, match="refused"):
        load_overlapped(load, range(5))
    assert sorted(loaded) == ([0, 1, 2, 3] if refused else [1])
