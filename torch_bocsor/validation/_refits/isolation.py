"""Isolate a refit from global state: random generators, thread pools and warning filters."""

import os
import pickle
import random
import subprocess
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np
import sklearn
import torch
from joblib import parallel_config
from threadpoolctl import ThreadpoolController

from torch_bocsor._utils.messages import ExplanationWarning

T = TypeVar("T")

_CPU_LIMIT_VARIABLE = "LOKY_MAX_CPU_COUNT"

# The global generators belong to the process, so only one thread at a time may seed them.
_RNG_LOCK = threading.RLock()
_thread_state = threading.local()


class GlobalSettings(NamedTuple):
    """The caller's settings that affect training, which a worker does not inherit."""

    default_dtype: torch.dtype
    sklearn_config: dict[str, Any]


def get_global_settings() -> GlobalSettings:
    return GlobalSettings(torch.get_default_dtype(), sklearn.get_config())


def run_deterministically(function: Callable[[], T], seed: int, settings: GlobalSettings) -> T:
    """Call `function` so that its result is bitwise identical in any worker."""
    if _is_dask_process():
        # Dask's background threads draw from the global generators whenever they estimate the
        # size of a message, so no seed holds inside its processes.
        return _run_in_subprocess(partial(run_deterministically, function, seed, settings))
    with seed_generators(seed), _use_worker_defaults(settings), _disable_nested_parallelism():
        return function()


@contextmanager
def seed_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of PyTorch, NumPy and Python, and restore them on exit."""
    with _RNG_LOCK:
        restore_generators = save_generators()
        try:
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            torch.manual_seed(seed)
            yield
        finally:
            restore_generators()


def save_generators() -> Callable[[], None]:
    """Return a function that resets the global generators to their present states."""
    setters = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),  # noqa: NPY002
        partial(torch.set_rng_state, torch.get_rng_state()),
    ]
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        backend = torch.get_device_module(accelerator)
        # Query an accelerator only if it is in use, since an old driver fails. MPS has no lazy
        # initialisation, and hence no `is_initialized`.
        if getattr(backend, "is_initialized", backend.is_available)():
            setters += [
                partial(backend.set_rng_state, backend.get_rng_state(index), index)
                for index in range(backend.device_count())
            ]

    def restore_generators() -> None:
        for set_state in setters:
            set_state()

    return restore_generators


@contextmanager
def _use_worker_defaults(settings: GlobalSettings) -> Iterator[None]:
    """Apply `settings`, enable gradients, and limit every thread pool to one thread.

    The thread count sets the order of summation, and training amplifies the rounding differences.
    """
    previous_thread_count = torch.get_num_threads()
    previous_dtype = torch.get_default_dtype()
    try:
        torch.set_num_threads(1)
        torch.set_default_dtype(settings.default_dtype)
        with (
            sklearn.config_context(**settings.sklearn_config),
            torch.enable_grad(),
            _find_thread_pools(len(sys.modules)).limit(limits=1),
        ):
            yield
    finally:
        torch.set_num_threads(previous_thread_count)
        torch.set_default_dtype(previous_dtype)


@contextmanager
def _disable_nested_parallelism() -> Iterator[None]:
    """Run an estimator's own `n_jobs` in this thread, where the generators are seeded.

    LightGBM ignores OpenMP's limit, and by default takes its thread count from `joblib.cpu_count`.
    """
    previous_limit = os.environ.get(_CPU_LIMIT_VARIABLE)
    try:
        os.environ[_CPU_LIMIT_VARIABLE] = "1"
        with parallel_config(backend="sequential"):
            yield
    finally:
        if previous_limit is None:
            del os.environ[_CPU_LIMIT_VARIABLE]
        else:
            os.environ[_CPU_LIMIT_VARIABLE] = previous_limit


@lru_cache(maxsize=1)
def _find_thread_pools(module_count: int) -> ThreadpoolController:
    """Scan for thread pools, which takes milliseconds, only when `module_count` has changed."""
    return ThreadpoolController()


class _ThreadScopedCategory(type):
    """The metaclass of a category that matches `ExplanationWarning` in suppressing threads."""

    def __subclasscheck__(cls, category: type) -> bool:
        is_suppressing = getattr(_thread_state, "suppresses_warnings", False)
        return is_suppressing and issubclass(category, ExplanationWarning)


class _SuppressedWarning(Warning, metaclass=_ThreadScopedCategory):
    pass


@contextmanager
def suppress_explanation_warnings() -> Iterator[None]:
    """Ignore this package's warnings in the current thread.

    Warning filters are global to the process. A filter on `ExplanationWarning` itself would hide
    the warnings of other threads too, and permanently if one of them restored it on leaving its
    own `catch_warnings`.
    """
    was_suppressing = getattr(_thread_state, "suppresses_warnings", False)
    _thread_state.suppresses_warnings = True
    try:
        with warnings.catch_warnings(action="ignore", category=_SuppressedWarning):
            yield
    finally:
        _thread_state.suppresses_warnings = was_suppressing


def _is_dask_process() -> bool:
    """Return whether this process is a Dask worker or has a Dask client."""
    if "distributed" not in sys.modules:
        return False
    from distributed import default_client, get_worker

    for getter in (get_worker, default_client):
        try:
            getter()
        except ValueError:
            continue
        return True
    return False


def _run_in_subprocess(function: Callable[[], T]) -> T:
    """Call `function` in this thread's subprocess, which starts on first use and is reused."""
    request = cloudpickle.dumps(function)
    worker = getattr(_thread_state, "worker", None) or _SubprocessWorker()
    # If this call is interrupted, its late response must not be read by the next call.
    _thread_state.worker = None
    result, error = worker.send_request(request)
    _thread_state.worker = worker
    if error is not None:
        raise error
    return result


class _SubprocessWorker:
    """A Python process behind pipes, since Dask's workers may not use `multiprocessing`."""

    def __init__(self) -> None:
        command = [sys.executable, "-c", f"from {__name__} import serve_requests; serve_requests()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )
        weakref.finalize(self, _kill_process, self._process)

    def send_request(self, request: bytes) -> tuple:
        """Send a pickled function, and return its (result, exception)."""
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError):
            raise RuntimeError(
                f"The subprocess of a refit exited with code {self._process.wait()}. "
                "It may have run out of memory."
            ) from None


def _kill_process(process: subprocess.Popen) -> None:
    with process:
        process.kill()


def serve_requests() -> None:
    """Call each function that arrives on stdin, until the parent process closes the pipe."""
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # output of the user's code goes to stderr, not into the response stream
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        request = pickle.load(requests)
        response: tuple[object, Exception | None]
        try:
            response = pickle.loads(request)(), None
        except Exception as error:
            error.add_note(traceback.format_exc())
            response = None, error
        responses.write(cloudpickle.dumps(response))
        responses.flush()
