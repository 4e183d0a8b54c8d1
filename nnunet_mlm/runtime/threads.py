"""Runs work that releases the GIL, such as reading and resampling scans, in threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from joblib import cpu_count


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_thread_count: int
) -> Generator[Result, None, None]:
    """Yield the results in order, while threads compute the next ones.

    At most one item waits for a thread, so memory stays bounded and Ctrl-C is quick. The thread count respects
    the process's CPU affinity and its container's quota.
    """
    thread_count = min(max_thread_count, cpu_count())
    futures: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
