"""Refuse a refit that trains state which outlives it, and so reaches the other refits.

The state is whatever the refit's function can reach before the call. Each refit checks its own
effect on it, so the outcome is the same in a worker that holds a pickled copy.
"""

import pickle
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from copy import deepcopy
from types import FunctionType
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from torch_bocsor._utils.torch_internals import get_version_counter
from torch_bocsor.validation._refits.fingerprint import Fingerprinter
from torch_bocsor.validation._refits.references import (
    ObjectNode,
    find_reachable_objects,
    is_library,
    list_code_names,
)

T = TypeVar("T")

_MIN_DISTINCT_OUTPUTS = 8
_SAMPLE_SIZE = 1024
"""Training changes nearly all values of a tensor, so a sample shows it at a constant cost."""

_active_snapshot: ContextVar["_StateSnapshot | None"] = ContextVar("snapshot", default=None)
_refitted_estimators: WeakValueDictionary[tuple[int, ...], Any] = WeakValueDictionary()
"""The shared estimators that a refit has fitted, by the ids of their attributes since then."""


def call_without_leaks(function: Callable[[Any], T], data: object) -> T:
    """Call `function`, and raise if it continues to train anything that existed before the call.

    It may train shared state that it first overwrites, by `load_state_dict`, `reset_parameters` or
    an estimator's `fit`. The result is then a copy, which the next call cannot overwrite.
    """
    snapshot = _StateSnapshot(function)
    with ExitStack() as stack:
        stack.callback(_active_snapshot.reset, _active_snapshot.set(snapshot))
        if any(isinstance(node.value, Tensor) for node in snapshot.nodes.values()):
            stack.enter_context(register_module_forward_pre_hook(snapshot.record_resets))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
        result = function(data)
    snapshot.current_nodes = find_reachable_objects(function)
    snapshot.check_no_training()
    if snapshot.find_overwritten().isdisjoint(find_reachable_objects(result)):
        return result
    try:
        return pickle.loads(cloudpickle.dumps(result))  # unlike `deepcopy`, this copies closures
    except (pickle.PicklingError, RuntimeError, TypeError):  # TorchScript, for example
        return deepcopy(result)


def check_model_is_trained(model: object) -> None:
    """Raise if the model that `fit` returned holds only state from before the current refit."""
    if (snapshot := _active_snapshot.get()) is not None:
        snapshot.check_model(find_reachable_objects(model))


def compute_model_digest(model: object, outputs: Tensor) -> str | None:
    """Return a digest of a model that no other training rows would give, or None if there is none.

    A model with few distinct `outputs`, such as a stump, may result from several training sets.
    """
    if _active_snapshot.get() is None or len(outputs.cpu().unique()) < _MIN_DISTINCT_OUTPUTS:
        return None
    values = (node.value for node in find_reachable_objects(model).values())
    if any(isinstance(value, nn.Module) or is_estimator(type(value)) for value in values):
        with suppress(TypeError, RecursionError):  # its state cannot be read
            return Fingerprinter().compute_digest(model, is_shared=False)
    return None


def check_models_differ(digests: list[str | None], train_indices: list[np.ndarray]) -> None:
    """Raise if folds with different training rows have one model, as when `fit` loads a file."""
    for index, digest in enumerate(digests):
        first = digests.index(digest)
        if digest and len(np.setxor1d(train_indices[first], train_indices[index])):
            raise ValueError(
                f"`fit` returned identical models for folds {first} and {index}, whose training "
                "rows differ, so the model may have seen the held-out rows. Check for a cached "
                "model, or an early-stopping checkpoint that outlives a call of `fit`."
            )


def is_estimator(model: object) -> bool:
    return hasattr(model, "fit") and hasattr(model, "get_params")


class _TensorSample(NamedTuple):
    write_count: int
    values: bytes


class _StateSnapshot:
    """The objects that a function can reach, with a sample of every tensor and array."""

    def __init__(self, function: object) -> None:
        self.nodes = find_reachable_objects(function)
        self.current_nodes = self.nodes
        """A later traversal, with which `nodes` is compared."""
        values = {key: node.value for key, node in self.nodes.items()}
        modules = [value for value in values.values() if isinstance(value, nn.Module)]
        owned = {id(tensor) for module in modules for tensor in _get_tensors(module).values()}
        self._samples = {
            key: _sample_tensors(value)
            for key, value in values.items()
            if isinstance(value, nn.Module | Optimizer | Tensor | np.ndarray) and key not in owned
        }
        self._reset_names: dict[int, set[str]] = {}
        """For each module that has run, the tensors that were overwritten before it first did."""
        self._model_addresses: set[int] = set()
        """The memory that some model uses, which a bare tensor may share."""

    def record_resets(self, root: nn.Module, _: object) -> None:
        """Record, as a forward pre-hook, the state with which each module first runs."""
        if torch.compiler.is_compiling() or id(root) in self._reset_names:
            return
        for module in root.modules():
            if id(module) not in self._reset_names:
                self._reset_names[id(module)] = self._find_written(module)
                self._model_addresses |= _get_addresses(_get_tensors(module).values())

    def check_no_training(self) -> None:
        """Raise if some object now holds the result of training that started from its old state."""
        for node in self.nodes.values():
            if cause := self._describe_training(node.value):
                raise ValueError(
                    f"{_describe_object(node)} is shared by all refits, and {cause}. It would "
                    "carry the held-out rows or the true labels from one refit to the next. Create "
                    "it inside the function, or train a `copy.deepcopy` of it."
                )

    def check_model(self, model_nodes: dict[int, ObjectNode]) -> None:
        """Raise if the model was not trained, or holds an estimator that another refit fitted."""
        self.current_nodes = model_nodes
        self._model_addresses |= _get_addresses(node.value for node in model_nodes.values())
        stale, is_trained = [], False
        for key, (value, _, _) in model_nodes.items():
            if key not in self.nodes:
                is_trained |= isinstance(value, Tensor | np.ndarray | np.generic | float)
                is_trained |= is_estimator(type(value)) and not hasattr(value, "steps")
            elif self._find_written(value) or self._is_refitted(value):
                is_trained = True
            elif isinstance(value, nn.Module) or is_estimator(type(value)):
                stale.append(self.nodes[key])
        leaked = [node for node in stale if self._get_fit_key(node.value) in _refitted_estimators]
        if leaked or (stale and not is_trained):
            raise ValueError(
                f"{_describe_object((leaked or stale)[0])} was not trained by this call of `fit`, "
                "so it may have seen the held-out rows. Train a new model on the inputs that `fit` "
                "receives; to explain a model that is already trained, use `compare`."
            )

    def find_overwritten(self) -> set[int]:
        """Return the ids of the shared objects that the call wrote to, or assigned a variable."""
        overwritten = {key for key in self._samples if self._find_written(self.nodes[key].value)}
        for key, node in self.current_nodes.items():
            # A list only collects results, and copying an instance adds a cache to its class.
            if key in self.nodes and not isinstance(node.value, list | type):
                overwritten.update(item for item in node.referent_ids if item not in self.nodes)
        return overwritten

    def _describe_training(self, value: Any) -> str:
        """Return how the call trained `value` without resetting it, or "" if it did not."""
        if self._is_refitted(value):
            _refitted_estimators[self._get_fit_key(value)] = value
            if getattr(value, "warm_start", False):
                return "was fitted with `warm_start=True`"
            if hasattr(value, "partial_fit") and self._uses_attribute("partial_fit"):
                return "the function calls `partial_fit`"
        trained = self._find_written(value, compare_values=True)
        trained -= self._reset_names.get(id(value), set())
        if not trained:
            return ""
        if isinstance(value, Optimizer):  # `load_state_dict` replaces its `state`
            return "its `state` accumulates" * (id(value.state) in self.nodes)
        if not isinstance(value, nn.Module):
            is_weight = getattr(value, "requires_grad", False)
            is_weight |= not self._model_addresses.isdisjoint(_get_addresses([value]))
            return "training changed its values" * is_weight
        if trained <= dict(value.named_buffers()).keys():
            return f"its buffer `{min(trained)}` changed (a frozen module needs `eval()`)"
        return f"training changed its `{max(trained)}`"

    def _find_written(self, value: object, compare_values: bool = False) -> set[str]:
        """Name the tensors of `value` that were written to, or only those whose values differ."""
        if id(value) not in self._samples:
            return set()
        before = self._samples[id(value)]
        return {
            name
            for name, sample in _sample_tensors(value).items()
            if name not in before
            or sample.values != before[name].values
            or (sample.write_count != before[name].write_count and not compare_values)
        }

    def _is_refitted(self, value: object) -> bool:
        """Return whether `value` is a shared estimator that has been assigned new attributes."""
        return any(key not in self.nodes for key in self._get_fit_key(value))

    def _get_fit_key(self, value: object) -> tuple[int, ...]:
        """Return the ids of an estimator's attributes, or () for any other object."""
        has_attributes = is_estimator(type(value)) and hasattr(value, "__dict__")
        node = self.current_nodes.get(id(vars(value))) if has_attributes else None
        return () if node is None else (id(value), *node.referent_ids)

    def _uses_attribute(self, name: str) -> bool:
        return any(
            name in list_code_names(value.__code__).attributes
            for value, _, _ in self.nodes.values()
            if isinstance(value, FunctionType) and not is_library(value.__module__)
        )


def _describe_object(node: ObjectNode) -> str:
    location = "" if node.variable is None else f" in `{node.variable}`"
    return f"The {type(node.value).__name__}{location}"


def _get_tensors(value: Any) -> dict[str, Any]:
    """Return the tensors that a module or an optimizer holds directly, or a bare tensor itself."""
    if isinstance(value, nn.Module):
        return dict([*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)])
    if isinstance(value, Optimizer):
        items = (item for state in value.state.values() for item in state.values())
        return {str(index): item for index, item in enumerate(items) if torch.is_tensor(item)}
    return {"": value}


def _sample_tensors(value: object) -> dict[str, _TensorSample]:
    samples = {}
    for name, array in _get_tensors(value).items():
        if isinstance(array, np.ndarray):
            values = np.asarray(array).flat[:: array.size // _SAMPLE_SIZE + 1]
            samples[name] = _TensorSample(0, values.tobytes())
        elif _is_dense_tensor(array):
            sample = array.detach().reshape(-1)[:: array.numel() // _SAMPLE_SIZE + 1]
            values = sample.cpu().to(torch.complex128).numpy(force=True)  # holds any dtype exactly
            samples[name] = _TensorSample(get_version_counter(array), values.tobytes())
    return samples


def _get_addresses(values: Iterable[Any]) -> set[int]:
    """Return the memory addresses of those `values` that are tensors or arrays."""
    return {
        value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr()
        for value in values
        if isinstance(value, np.ndarray) or _is_dense_tensor(value)
    }


def _is_dense_tensor(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return is_plain and not (value.is_meta or value.is_quantized or value.is_nested)
