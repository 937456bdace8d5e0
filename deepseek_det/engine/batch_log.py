"""SGLang's two log lines, which show the cache and the batch at work."""

import logging
import time
from collections import Counter

import numpy as np

from ..scheduler.batch import Batch
from ..scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


class BatchLog:
    def __init__(self, decode_interval: int) -> None:
        self.decode_interval = decode_interval
        self.throughput = 0.0
        self._steps = 0
        self._tokens = 0
        self._since = time.perf_counter()
        self._drafts: Counter[str] = Counter()  # since the last line

    def note_drafts(self, batch: Batch, accepted: np.ndarray) -> None:
        count = int(accepted.sum())
        proposed = int(batch.drafts[: batch.decodes].sum())
        self._drafts.update(decodes=batch.decodes, proposed=proposed, accepted=count)
        self._tokens += count

    def _acceptance(self) -> str:
        drafts = self._drafts
        if not drafts["decodes"]:
            return ""
        length = 1 + drafts["accepted"] / drafts["decodes"]
        rate = drafts["accepted"] / max(drafts["proposed"], 1)
        drafts.clear()
        return f"accept len: {length:.2f}, accept rate: {rate:.2f}, "

    def note(self, batch: Batch, scheduler: Scheduler, graphed: bool) -> None:
        used = scheduler.cache.capacity - scheduler.cache.available
        usage = used / scheduler.cache.capacity
        queued = len(scheduler.waiting)
        prefills = batch.inputs.spans.counts[batch.decodes :]
        if len(prefills):
            cached = sum(len(prefix.slots) for prefix in batch.inputs.prefixes)
            logger.info(
                f"Prefill batch, #new-seq: {len(prefills)}, #new-token: {prefills.sum()}, "
                f"#cached-token: {cached}, token usage: {usage:.2f}, "
                f"#running-req: {batch.decodes}, #queue-req: {queued}"
            )
        if not batch.decodes:
            return
        self._steps += 1
        self._tokens += batch.decodes
        if self._steps % self.decode_interval == 0:
            now = time.perf_counter()
            self.throughput = self._tokens / (now - self._since)
            self._tokens = 0
            self._since = now
            logger.info(
                f"Decode batch, #running-req: {batch.decodes}, #token: {used}, "
                f"token usage: {usage:.2f}, {self._acceptance()}cuda graph: {graphed}, "
                f"gen throughput (token/s): {self.throughput:.2f}, #queue-req: {queued}"
            )
