"""References to models and data that never make the pickling of a result fail."""

import pickle
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import cloudpickle

T = TypeVar("T")


@dataclass(frozen=True)
class LocalHandle(Generic[T]):
    """A value that stays in this process: a pickled copy holds None."""

    value: T | None = None

    def __reduce__(self) -> tuple:
        return LocalHandle, ()

    def __deepcopy__(self, memo: object) -> "LocalHandle[T]":
        return self


@dataclass(frozen=True)
class ModelHandle:
    """A model that a pickled copy holds if it can be pickled and unpickled, and else None."""

    model: Any = None

    def __reduce__(self) -> tuple:
        try:
            return _unpickle_model, (cloudpickle.dumps(self.model),)
        except Exception:  # the user's `__reduce__` may raise anything
            return ModelHandle, ()


def _unpickle_model(content: bytes) -> ModelHandle:
    try:
        return ModelHandle(pickle.loads(content))
    except Exception:
        return ModelHandle()
