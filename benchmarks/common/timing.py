"""Measure wall time and peak memory."""

import ctypes
import gc
import statistics
import sys
import threading
from collections.abc import Callable
from time import perf_counter, sleep
from typing import TypeVar

import psutil
import torch

T = TypeVar("T")


def time_call(call: Callable[[], T]) -> tuple[float, T]:
    """Return the seconds that one call takes, and its result."""
    began = perf_counter()
    result = call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return perf_counter() - began, result


def time_repeats(call: Callable[[], T], budget: float) -> tuple[list[float], T]:
    """Warm up, then time as many runs as fit the budget in seconds: 1 at least, 51 at most."""
    first, result = time_call(call)
    n_runs = min(51, max(1, round(budget / first)))
    return [time_call(call)[0] for _ in range(n_runs)], result


def measure_median_seconds(call: Callable[[], object], budget: float = 0.3) -> float:
    return statistics.median(time_repeats(call, budget)[0])


def measure_peak_memory(call: Callable[[], T]) -> tuple[float, T]:
    """Return the peak megabytes that a call adds: resident memory, or the GPU's if larger."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would hide this call's
    if cuda := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]
    on_gpu = torch.cuda.memory_allocated() if cuda else 0

    def sample_memory() -> None:
        while not done.is_set():
            samples.append(process.memory_info().rss)
            sleep(0.001)

    watcher = threading.Thread(target=sample_memory)
    watcher.start()
    try:
        result = call()
    finally:
        done.set()
        watcher.join()
    on_gpu = torch.cuda.max_memory_allocated() - on_gpu if cuda else 0
    return max(max(samples) - samples[0], on_gpu) / 1e6, result
