"""Select the backend for a job, by estimated cost and never by a clock."""

from collections.abc import Callable
from typing import TypeVar

from torch_bocsor._affine_prefix.graph import NotAffineError
from torch_bocsor._bocsor.backends.affine_prefix import AffinePrefixBackend
from torch_bocsor._bocsor.backends.audit import (
    AuditLimits,
    audit_gradients,
    get_initial_size,
)
from torch_bocsor._bocsor.backends.base import (
    Backend,
    BackendInfo,
    ExactBackend,
    UnsupportedModelError,
)
from torch_bocsor._bocsor.backends.dense import DenseBackend, SeparableBackend
from torch_bocsor._bocsor.backends.differentiable import (
    FORWARD_PASSES_PER_GRADIENT,
    GradientUnavailableError,
    TorchBackend,
)
from torch_bocsor._bocsor.backends.error_estimation import MAX_RELATIVE_ERROR, AuditResult
from torch_bocsor._bocsor.backends.gradient import NODE_COUNT
from torch_bocsor._bocsor.backends.trees import TreeBackend
from torch_bocsor._bocsor.reference import BackendInputs
from torch_bocsor._bocsor.selectors import Selection
from torch_bocsor._bocsor.settings import Method, Settings
from torch_bocsor._utils.messages import format_duration, warn

T = TypeVar("T")

EXACT_BACKENDS: tuple[type[ExactBackend], ...] = (
    TreeBackend,
    AffinePrefixBackend,
    SeparableBackend,
    DenseBackend,
)
"""In order of preference. The last one applies to every model."""

# Seconds are nominal ones, from `cost_model`, except for MIN_WARNING_SECONDS.
MIN_SPEEDUP = 1.5
"""The estimated speedup at which an approximation is worth its error."""
GRADIENT_SETUP_SECONDS = 0.03
MAX_ERROR_PER_SECOND = 0.6
"""Where an exact run would be short anyway, the accepted error is proportional to its duration."""
MIN_WARNING_SECONDS = 60
_MIN_GROUP_COUNT = 33
"""Fewer swaps per sample are large, so gradients would save little and rarely pass the audit."""
_SCORING_SECONDS = 3e-9
"""The cost per swap of preparing and scoring it, which is about equal in all backends."""
_SELECTED_SWAP_OVERHEAD = 2
"""Swaps that are gathered one by one cost this many times as much as whole batches."""


def run_with_fallback(run: Callable[[ExactBackend], T], method: Method, inputs: BackendInputs) -> T:
    """Call `run` on the first exact backend that applies, restarting if a backend gives up."""
    reason = f"`method` is {method!r}"
    for backend_class in EXACT_BACKENDS:
        if method not in backend_class.methods:
            continue
        try:
            backend = backend_class(inputs)
            backend.reason = backend.reason or reason
            return run(backend)
        except (UnsupportedModelError, NotAffineError) as error:
            reason = str(error) or reason
    raise AssertionError(f"No backend applies: {reason}")


def select_backend(
    exact: ExactBackend, selection: Selection, settings: Settings
) -> tuple[Backend, BackendInfo]:
    """Return `exact`, or a gradient backend on top of it if that is faster and accurate enough."""
    boundary = selection.boundary
    if not isinstance(exact, TorchBackend) or not len(boundary):
        return exact, BackendInfo(exact.name, exact.reason)
    group_ids = settings.group_ids[boundary.indices[0] % len(settings.group_ids)]
    job = JobSize(exact, len(boundary), len(exact.get_groups(group_ids)))
    shard_swap_count = job.swap_count // settings.rank_info.world_size

    def keep_exact(cause: str, advice: str = "") -> tuple[Backend, BackendInfo]:
        reason = f"{exact.reason}; {cause}" if cause else exact.reason
        _warn_if_slow(exact, shard_swap_count, reason, advice)
        return exact, BackendInfo(exact.name, reason)

    if settings.method == "gradient":
        limits = job.get_audit_limits()._replace(max_error=MAX_RELATIVE_ERROR)
        audit = audit_gradients(exact, selection, settings, limits)
        return audit.backend, _describe_audit(audit, "`method` is 'gradient'")
    if settings.method != "auto":
        return keep_exact("", '`method="auto"`, the default, uses audited gradients where it can.')
    if not job.prefers_gradients():
        return keep_exact(f"gradients would not speed up {job.swap_count:,} swaps")

    limits = job.get_audit_limits()
    try:
        audit = audit_gradients(exact, selection, settings, limits)
    except GradientUnavailableError as error:
        return keep_exact(f"gradients are unavailable, as {error.reason}")
    if not audit.error <= limits.max_error:
        cause = f"gradients failed the audit, with an error of {audit.error:.2f}"
        return keep_exact(cause, '`method="gradient"` accepts that error.')
    gradient_count = max(1, audit.backend.part_count * NODE_COUNT)
    if not job.is_gradient_faster(gradient_count, audit.exact_fraction):
        return keep_exact(f"gradients would leave {audit.exact_fraction:.0%} of the swaps to run")
    exact_count = int(audit.exact_fraction * shard_swap_count)
    _warn_if_slow(exact, exact_count, "gradients cannot estimate them")
    if audit.backend.part_count:
        pass_count = (
            FORWARD_PASSES_PER_GRADIENT * gradient_count * shard_swap_count // job.group_count
        )
        _warn_if_slow(exact, pass_count, "plain gradients failed the audit", unit="model passes")
    reason = f"gradients are faster than {job.swap_count:,} exact swaps, and passed the audit"
    return audit.backend, _describe_audit(audit, reason)


class JobSize:
    """The nominal duration of a job on an exact backend, and on the gradient backend over it."""

    def __init__(self, exact: TorchBackend, sample_count: int, group_count: int) -> None:
        self._exact = exact
        self.sample_count = sample_count
        self.group_count = group_count
        self.swap_count = sample_count * group_count

    @property
    def exact_seconds(self) -> float:
        return self.swap_count * (self._exact.costs.swap + _SCORING_SECONDS)

    def prefers_gradients(self) -> bool:
        return self.group_count >= _MIN_GROUP_COUNT and self.is_gradient_faster()

    def is_gradient_faster(self, gradient_count: int = 1, exact_fraction: float = 0.0) -> bool:
        costs = self._exact.costs
        evaluation_count = get_initial_size(self.sample_count).evaluation_count
        evaluation_count += int(_SELECTED_SWAP_OVERHEAD * exact_fraction * self.swap_count)
        seconds = GRADIENT_SETUP_SECONDS + evaluation_count * costs.point
        seconds += self.sample_count * gradient_count * costs.gradient
        return MIN_SPEEDUP * (seconds + self.swap_count * _SCORING_SECONDS) < self.exact_seconds

    def get_audit_limits(self) -> AuditLimits:
        """Limit the audit to a fraction of the time that the exact run would take."""
        costs, seconds = self._exact.costs, self.exact_seconds
        return AuditLimits(
            max_error=min(MAX_RELATIVE_ERROR, MAX_ERROR_PER_SECOND * seconds),
            max_evaluation_count=seconds / 2 / costs.point,
            max_gradient_count=seconds / 4 / (self.sample_count * costs.gradient),
        )


def _describe_audit(audit: AuditResult, reason: str) -> BackendInfo:
    backend = audit.backend
    if backend.part_count:
        reason += f"; integrated in {backend.part_count * NODE_COUNT} passes per row"
    if backend.exact_features is not None:
        feature_count = int(backend.exact_features.count_nonzero())
        reason += f"; {feature_count:,} features that the gradient may miss were swapped exactly"
    return BackendInfo("gradient", reason, audit.error)


def _warn_if_slow(
    exact: TorchBackend, swap_count: int, reason: str, advice: str = "", unit: str = "swaps"
) -> None:
    """Tell the user how long the swaps, or as many model passes, will take, if that is long."""
    if not swap_count or swap_count * exact.setup_seconds_per_sample < MIN_WARNING_SECONDS:
        return
    seconds = swap_count * exact.measure_swap_seconds()
    if seconds >= MIN_WARNING_SECONDS:
        warn(
            f"{swap_count:,} {unit} on the {exact.name} path will take about "
            f"{format_duration(seconds)} ({reason}). A lower `percentile` saves time. "
            f"{advice}".rstrip()
        )
