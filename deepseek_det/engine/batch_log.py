"""SGLang's two log lines, which show the cache and the batch at work."""

import logging
import time

from .request import Batch
from .scheduler import Scheduler

logger = logging.getLogger(__name__)


class BatchLog:
    def __init__(self, decode_interval: int) -> None:
        self.decode_interval = decode_interval
        self.throughput = 0.0
        self._steps, self._tokens, self._since = 0, 0, time.perf_counter()

    def note(self, batch: Batch, scheduler: Scheduler, graphed: bool) -> None:
        cache, queued = scheduler.cache, len(scheduler.waiting)
        used = cache.capacity - cache.available
        if prefills := batch.chunks[batch.decodes :]:
            logger.info(
                "Prefill batch, #new-seq: %d, #new-token: %d, #cached-token: %d, token usage: %.2f, "
                "#running-req: %d, #queue-req: %d",
                len(prefills), sum(chunk.stop - chunk.start for chunk in prefills),
                sum(len(cached) for _, cached in batch.prefixes), used / cache.capacity, batch.decodes, queued,
            )  # fmt: skip
        if not batch.decodes:
            return
        self._steps, self._tokens = self._steps + 1, self._tokens + batch.decodes
        if self._steps % self.decode_interval == 0:
            now = time.perf_counter()
            self.throughput, self._tokens, self._since = self._tokens / (now - self._since), 0, now
            logger.info(
                "Decode batch, #running-req: %d, #token: %d, token usage: %.2f, cuda graph: %s, "
                "gen throughput (token/s): %.2f, #queue-req: %d",
                batch.decodes, used, used / cache.capacity, graphed, self.throughput, queued,
            )  # fmt: skip
