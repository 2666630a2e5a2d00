"""Reference-counted contexts, for process-wide state that several threads change at once."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

_lock = threading.RLock()
_active_contexts: dict[Hashable, tuple[int, ExitStack]] = {}
"""The reference count and the exit stack of each shared context."""


@contextmanager
def share_context(
    key: Hashable, create_context: Callable[[], AbstractContextManager]
) -> Iterator[None]:
    """Enter `create_context()` for the first user of `key`, and exit it after the last one.

    Without this, the first thread to finish would restore global state that others still need.
    """
    with _lock:
        n_users, stack = _active_contexts.get(key) or (0, ExitStack())
        if not n_users:
            stack.enter_context(create_context())
        _active_contexts[key] = (n_users + 1, stack)
    try:
        yield
    finally:
        with _lock:
            n_users, stack = _active_contexts.pop(key)
            if n_users > 1:
                _active_contexts[key] = (n_users - 1, stack)
            else:
                stack.close()
