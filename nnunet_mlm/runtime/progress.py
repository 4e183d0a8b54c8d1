"""Progress of a long phase: a bar on a terminal, and log lines wherever the output is redirected."""

import logging
from collections.abc import Collection, Iterator
from datetime import timedelta
from time import monotonic

from tqdm import tqdm

_logger = logging.getLogger(__name__)
LOG_INTERVAL_SECONDS = 30.0


def track_progress[Item](items: Collection[Item], title: str, *, logs_start: bool = True) -> Iterator[Item]:
    """Yield `items`. Without a terminal, log the remaining time at intervals, and with `logs_start` the start."""
    start_time = log_time = monotonic()
    with tqdm(items, title, leave=False, disable=None) as progress_bar:
        if progress_bar.disable and logs_start:
            _logger.info("%s: 0/%d", title, len(items))
        for count, item in enumerate(progress_bar, 1):
            yield item
            now = monotonic()
            if progress_bar.disable and now - log_time >= LOG_INTERVAL_SECONDS and count < len(items):
                remaining = format_duration((now - start_time) * (len(items) - count) / count)
                _logger.info("%s: %d/%d, %s left", title, count, len(items), remaining)
                log_time = now


def format_duration(seconds: float) -> str:
    """Format as hours, minutes and whole seconds, such as `0:12:05`."""
    return str(timedelta(seconds=round(seconds)))
