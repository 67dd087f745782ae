"""A thread pool for per-image work. Pillow releases the GIL while it decodes."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from operator import length_hint

from lightning.pytorch.utilities import suggested_max_num_workers

from lit_vision.support.console import track_progress

MAX_THREADS = 16
CHUNK_SIZE = 256  # items in flight, which bounds memory and the delay after Ctrl-C
TIMED_ITEMS = 4  # the first items of each chunk run in the calling thread, to measure their cost
MIN_ITEM_SECONDS = 0.0005  # for cheaper items, threads only contend for the GIL


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], description: str
) -> Generator[Result]:
    """Yield `function(item)` for each item in order, with a progress bar labeled `description`."""

    def generate_results() -> Iterator[Result]:
        with ThreadPoolExecutor(min(MAX_THREADS, suggested_max_num_workers(1) + 1)) as pool:
            for chunk in batched(items, CHUNK_SIZE, strict=False):
                start_time = time.perf_counter()
                timed_results = list(map(function, chunk[:TIMED_ITEMS]))
                is_cheap = time.perf_counter() - start_time < TIMED_ITEMS * MIN_ITEM_SECONDS
                remaining_results = (map if is_cheap else pool.map)(function, chunk[TIMED_ITEMS:])
                yield from timed_results
                yield from remaining_results

    return track_progress(generate_results(), description, length_hint(items) or None)
