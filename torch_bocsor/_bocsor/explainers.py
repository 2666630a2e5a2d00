"""`BoCSoR` and `ExpectedBoCSoR`: the Captum classes."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from captum.attr import PerturbationAttribution
from captum.log import log_usage
from torch import Tensor

from torch_bocsor._bocsor.accumulator import ScoreTotals
from torch_bocsor._bocsor.algorithm import run_bocsor
from torch_bocsor._bocsor.backends.selection import run_with_fallback
from torch_bocsor._bocsor.reference import BackendInputs
from torch_bocsor._bocsor.result import (
    BoCSoRResult,
    build_result,
    check_global_map,
    check_local_maps,
)
from torch_bocsor._bocsor.scorers import BinaryScorer, ExpectedScorer, Scorer
from torch_bocsor._bocsor.selectors import (
    PARTNERS,
    ClassPairSelector,
    Partners,
    PerInputSelector,
    SampleSelector,
)
from torch_bocsor._bocsor.settings import METHODS, Method, Settings
from torch_bocsor._data.alignment import align_to_index
from torch_bocsor._data.groups import parse_feature_mask
from torch_bocsor._data.inputs import (
    AttributionMap,
    FlatInputs,
    ForwardArgs,
    InputData,
    flatten_inputs,
)
from torch_bocsor._data.labels import TaskName
from torch_bocsor._data.tensors import Array
from torch_bocsor._model.interface import (
    ForwardFunc,
    adapt_forward_func,
    align_to_estimator,
    prepare_inputs,
)
from torch_bocsor._model.runner import ReferenceCache, prepare_model
from torch_bocsor._model.targets import Labels, Target
from torch_bocsor._utils.checks import check_choice, check_count
from torch_bocsor._utils.distributed import (
    SINGLE_PROCESS,
    ProcessGroup,
    RankInfo,
    run_and_all_gather,
)
from torch_bocsor._utils.docstrings import fill_doc
from torch_bocsor._utils.memory import check_memory, get_free_bytes

_BYTES_PER_CANDIDATE = 100


@fill_doc
class BoCSoR(PerturbationAttribution):
    """Measure how often one feature alone flips the decision (Boundary Crossing Solo Ratio).

    For each row near another class, find the nearest point toward that class that the model assigns
    to it. A feature is relevant if setting it alone back restores the original class. With
    thousands of features and a smooth model few do: prefer `ExpectedBoCSoR` there. In a regression,
    each row crosses a threshold of its own, between class 0 below and class 1 above.

    Parameters
    ----------
    %(forward_func)s
    %(reference)s
    %(reference_labels)s
    %(k)s
    %(steps)s
    percentile : float, default=10
        The percentage of each class, nearest to the other class first, that is explained.
    %(method)s
    %(model_task)s
    %(recenter)s

    References
    ----------
    %(alfeo)s

    Examples
    --------
    %(logit_example)s
    >>> from torch_bocsor import BoCSoR
    >>> BoCSoR(model, reference, [0, 1], steps=3).attribute_global(0, 1).importance
    tensor([1., 1., 0.])
    """

    partners: Partners = "nearest"

    def __init__(
        self,
        forward_func: ForwardFunc,
        reference: InputData,
        labels: "Array | None" = None,
        *,
        k: int = 10,
        steps: int = 10,
        percentile: float = 10,
        method: Method = "auto",
        task: TaskName | None = None,
        recenter: bool = False,
    ) -> None:
        forward_func = adapt_forward_func(forward_func, reference)
        super().__init__(forward_func)
        self.k = check_count(k, "k")
        self.steps = check_count(steps, "steps")
        if not (isinstance(percentile, int | float | np.number) and 0 <= percentile <= 100):
            raise ValueError(f"`percentile` must lie between 0 and 100, but is {percentile!r}.")
        self.percentile = percentile
        self.method = check_choice(method, METHODS, "method")
        self.recenter = recenter
        samples = align_to_estimator(
            flatten_inputs(reference, "reference"), forward_func, "reference"
        )
        self._reference = replace(samples, flat=samples.flat.contiguous())
        self._labels = Labels.from_arguments(labels, samples, forward_func, task)
        self._cache: ReferenceCache | None = None  # set by `compare` and `cross_explain`
        candidate_count = min(self.k, len(samples)) * self.steps
        check_memory(
            _BYTES_PER_CANDIDATE * candidate_count,
            torch.device("cpu"),
            f"{candidate_count:,} grid points",
            "Lower `steps`.",
        )

    @classmethod
    def get_name(cls) -> str:
        """Return the name that Captum's tools show."""
        return cls.__name__

    def __repr__(self) -> str:
        return (
            f"{self.get_name()}({len(self._reference):,} reference rows of shape "
            f"{self._reference.spec}, k={self.k}, steps={self.steps}, "
            f"percentile={self.percentile}, method={self.method!r}"
            f"{', recenter=True' * self.recenter})"
        )

    @fill_doc
    @log_usage()
    def attribute(
        self,
        inputs: InputData,
        target: "Target | None" = None,
        additional_forward_args: object = None,
        feature_mask: "InputData | None" = None,
        perturbations_per_eval: int | None = None,
        show_progress: bool = False,
    ) -> AttributionMap:
        """Score each feature of each row, against partners from the reference.

        Parameters
        ----------
        inputs : Tensor, ndarray, DataFrame or tuple of them
            The rows to explain, of shape (n_inputs, ...), each shaped like a reference row.
        target : int, class value, list or Tensor, optional
            The class on the other side of the boundary, in any of Captum's forms. Where it is None
            or the predicted class, it is the class of the nearest reference row of another class.
        %(additional_forward_args)s
        feature_mask : Tensor, ndarray, Series or tuple of them, optional
            Integer group ids, shared or per row. A group is swapped as one, and each member gets
            its score. Use it to tie features, such as the two halves of a symmetric matrix. Scores
            of whole regions would mostly measure their size: score features, then average.
        perturbations_per_eval : int, optional
            The maximum number of rows in a model call, per input. By default it fits the memory.
        %(show_progress)s

        Returns
        -------
        Tensor, DataFrame or tuple
            The scores, in the shape of `inputs`; a DataFrame for a DataFrame. A row with no
            counterfactual gets zeros and a warning.

        Raises
        ------
        ValueError
            If `additional_forward_args` has a tensor with one row per input, and the explainer has
            no `labels`.
        """
        samples = prepare_inputs(inputs, self._reference.spec, self.forward_func)
        settings = self._create_settings(samples, feature_mask, show_progress)
        batch_size = _compute_batch_size(perturbations_per_eval, len(samples))
        selector = PerInputSelector(align_to_index(target, samples.row_names, "target"), self.k)
        totals = self._compute_totals(
            selector, settings, samples, additional_forward_args, batch_size
        )
        check_local_maps(totals)
        return samples.spec.to_attribution_map(
            totals.maps.to(samples.flat.device), samples.row_names
        )

    @fill_doc
    def attribute_global(
        self,
        original: "Target | None" = None,
        counterfactual: "Target | None" = None,
        *,
        additional_forward_args: object = None,
        feature_mask: "InputData | None" = None,
        perturbations_per_eval: int | None = None,
        show_progress: bool = False,
        keep_rows: bool = False,
        process_group: "ProcessGroup | None" = None,
    ) -> BoCSoRResult:
        """Score each feature over the boundary rows of the reference.

        Parameters
        ----------
        original : int or class value, optional
            The class of the boundary rows. None ranges over all classes, and pools the pairs.
        counterfactual : int or class value, optional
            The class on the other side of the boundary. None does the same.
        %(additional_forward_args)s
        %(feature_mask)s
        perturbations_per_eval : int, optional
            The maximum number of rows in a model call. By default it fits the memory.
        %(show_progress)s
        keep_rows : bool, default=False
            Whether to keep each boundary row's counterfactual and scores.
        process_group : torch.distributed.ProcessGroup, optional
            Ranks that share the boundary rows. Each makes this call with the same model and the
            whole reference, and each gets the whole result.

        Returns
        -------
        BoCSoRResult
            Its `importance` is the global map, in the shape of one row.

        Raises
        ------
        ValueError
            If the model has no decision boundary within the reference.
        """
        reference = self._reference
        selector = ClassPairSelector(
            original, counterfactual, self.percentile, self.k, self.partners
        )
        settings = self._create_settings(reference, feature_mask, show_progress, keep_rows)
        batch_size = _compute_batch_size(perturbations_per_eval, 1)
        compute_shard = partial(
            self._compute_totals, selector, settings, reference, additional_forward_args, batch_size
        )
        shards = run_and_all_gather(compute_shard, process_group)
        totals = ScoreTotals.merge(shards).to(reference.flat.device)
        check_global_map(totals, settings.scorer, len(reference))
        return build_result(totals, reference)

    def _create_scorer(self) -> Scorer:
        return BinaryScorer()

    def _create_settings(
        self,
        samples: FlatInputs,
        feature_mask: "InputData | None",
        show_progress: bool,
        keep_rows: bool = False,
    ) -> Settings:
        return Settings(
            name=self.get_name(),
            scorer=self._create_scorer(),
            method=self.method,
            group_ids=parse_feature_mask(feature_mask, samples),
            keep_rows=keep_rows,
            show_progress=show_progress,
        )

    def _compute_totals(
        self,
        selector: SampleSelector,
        settings: Settings,
        samples: FlatInputs,
        additional_forward_args: object,
        batch_size: int | None,
        rank_info: RankInfo = SINGLE_PROCESS,
    ) -> ScoreTotals:
        forward_args = ForwardArgs(additional_forward_args, len(samples))
        if forward_args.has_per_row_tensors and self._labels.values is None:
            raise ValueError(
                "`additional_forward_args` holds a tensor with one row per input, so the "
                "constructor needs `labels`. If that tensor is shared by all rows, bind it to the "
                "model with `functools.partial`."
            )
        settings = replace(settings, rank_info=rank_info)
        with prepare_model(
            self.forward_func,
            self._reference,
            forward_args,
            self._cache,
            needs_saturated_outputs=False,
        ) as model:
            model.check_output_shape()
            ends = _upload_if_small(self._reference.flat, model.device, settings)
            starts = ends if samples is self._reference else samples.flat
            distances = self._cache.squared_distances if self._cache else None
            inputs = BackendInputs(
                model, starts, ends, self._labels, self.steps, self.recenter, batch_size, distances
            )
            run = partial(run_bocsor, selector=selector, settings=settings)
            totals = run_with_fallback(run, self.method, inputs)
        return totals if rank_info is SINGLE_PROCESS else totals.to("cpu")


@fill_doc
class ExpectedBoCSoR(BoCSoR):
    """Compute BoCSoR with graded scores: the probability that a swap crosses the boundary.

    A swap scores the fraction of one grid step that it undoes, on the log-odds scale. That costs no
    further model calls, and gives a full map where the count of `BoCSoR` is nearly empty. This
    variant is not in the paper; :doc:`/methods` defines it.

    Parameters
    ----------
    %(forward_func)s
    %(reference)s
    %(reference_labels)s
    %(k)s
    %(steps)s
    percentile : float, default=100
        The percentage of each class, nearest to the other class first, that is explained.
    %(method)s
    %(model_task)s
    partners : {"matched", "nearest"}, default="matched"
        A row's partners in :meth:`attribute_global`. ``"matched"`` pairs the correctly predicted
        rows of two classes, by least total squared distance. ``"nearest"`` is the paper's search
        among `k` neighbours, which :meth:`attribute` always uses.
    net : bool, default=True
        Whether swaps that push away from the boundary count against those that push across, so that
        noise cancels. The sign of a row's score is not the direction of a group difference; `Haufe`
        gives that. ``False`` shows all that the model uses, suppressors included.
    %(recenter)s

    References
    ----------
    %(alfeo)s

    Examples
    --------
    %(logit_example)s
    >>> from torch_bocsor import ExpectedBoCSoR
    >>> ExpectedBoCSoR(model, reference, [0, 1], steps=3).attribute(reference[:1])
    tensor([[1.0000, 0.4000, 0.0000]])
    """

    def __init__(
        self,
        forward_func: ForwardFunc,
        reference: InputData,
        labels: "Array | None" = None,
        *,
        k: int = 10,
        steps: int = 10,
        percentile: float = 100,
        method: Method = "auto",
        task: TaskName | None = None,
        partners: Partners = "matched",
        net: bool = True,
        recenter: bool = False,
    ) -> None:
        super().__init__(
            forward_func,
            reference,
            labels,
            k=k,
            steps=steps,
            percentile=percentile,
            method=method,
            task=task,
            recenter=recenter,
        )
        self.partners = check_choice(partners, PARTNERS, "partners")
        self.net = net

    def _create_scorer(self) -> Scorer:
        return ExpectedScorer(self.net)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, partners={self.partners!r}, net={self.net})"


def _compute_batch_size(perturbations_per_eval: int | None, input_count: int) -> int | None:
    if perturbations_per_eval is None:
        return None
    return check_count(perturbations_per_eval, "perturbations_per_eval") * input_count


def _upload_if_small(data: Tensor, device: torch.device, settings: Settings) -> Tensor:
    """Copy data to a GPU that has ample memory, since a job reads each sample several times."""
    # Results are accumulated beside the data, and kept rows would take several times its memory.
    if device.type != "cuda" or data.device == device or settings.keep_rows:
        return data
    return data.to(device) if 4 * data.nbytes <= get_free_bytes(device) else data
