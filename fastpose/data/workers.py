"""Working through recordings on several threads: decoders and our kernels release the GIL."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
_MOST = 8  # each thread holds a chunk of frames, and the disk is the limit by then


def in_threads(
    work: Callable[[Item], Iterable[int]],
    items: Iterable[Item],
    progress: Callable[[int], object] | None = None,
) -> None:
    """Run the generator `work` on each item. It yields the frames it has done, and `progress` gets each item's sum.

    The first item's error is raised once every thread has stopped, which each does at its next yield.
    """
    stopped = threading.Event()

    def finish(item: Item) -> int:
        total = 0
        for count in work(item):
            total += count
            if stopped.is_set():
                break
        return total

    pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST))
    try:
        for count in pool.map(finish, items):
            if progress:
                progress(count)
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
