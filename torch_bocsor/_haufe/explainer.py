"""`Haufe`: the activation patterns of any model, as a Captum class."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

import numpy as np
import torch
from captum.attr import Attribution
from captum.log import log_usage
from torch import Tensor
from torch.utils.data import DataLoader

from torch_bocsor._data.alignment import align_to_index
from torch_bocsor._data.batch_reader import BatchReader
from torch_bocsor._data.inputs import AttributionMap, FlatInputs, ForwardArgs, InputData, to_tuple
from torch_bocsor._data.tensors import promote_to_float32, take_rows
from torch_bocsor._haufe.patterns import (
    PatternMaps,
    check_class_outputs,
    compute_patterns,
    describe_outputs,
)
from torch_bocsor._haufe.reference import (
    OutputKind,
    ReferenceStatistics,
    accumulate_statistics,
    get_input_names,
)
from torch_bocsor._model.interface import (
    ForwardFunc,
    adapt_forward_func,
    get_class_values,
    is_regressor,
    prepare_inputs,
)
from torch_bocsor._model.outputs import OutputTransform, check_no_nan, predict_classes
from torch_bocsor._model.runner import ReferenceCache, prepare_model
from torch_bocsor._model.targets import Target, get_class_names, to_target_indices
from torch_bocsor._utils.checks import check_choice
from torch_bocsor._utils.distributed import (
    ProcessGroup,
    RankInfo,
    get_rank_info,
    run_and_all_gather,
)
from torch_bocsor._utils.docstrings import fill_doc
from torch_bocsor._utils.handles import LocalHandle
from torch_bocsor._utils.messages import format_list


@fill_doc
@dataclass(frozen=True, repr=False, eq=False)
class HaufeResult:
    """The result of `Haufe.attribute_global`.

    A map has the shape of one reference row. The maps are pandas objects if the reference is a
    DataFrame, and tuples if it is a tuple.

    Attributes
    ----------
    patterns : Tensor, DataFrame or tuple
        One map per output, of shape (n_outputs, ...): the change of each feature, in its own units,
        per unit of that score.
    correlations : Tensor, DataFrame or tuple
        One map per output: each feature's Pearson correlation with that score.
    importance : Tensor, Series or tuple
        The map of each feature's multiple correlation with the scores, from 0 to 1.
    statistic : Tensor, Series or tuple
        That correlation as a z-score, with the sign of the last pattern if there is one score or
        two classes. It is no test: `permutation_test` tests the features against the labels.
    outputs : list
        The name of each pattern: a wrapped estimator's classes, or else the output indices.
    rank : int
        The number of linearly independent scores.
    read_as : str
        A description of how the model's outputs were interpreted.

    Examples
    --------
    %(suppressor_example)s
    >>> from torch_bocsor import Haufe
    >>> Haufe(lambda x: x[:, 0] - x[:, 1], data).attribute_global().importance
    tensor([0.7071, 0.0000])
    """

    patterns: AttributionMap
    correlations: AttributionMap
    importance: AttributionMap
    statistic: AttributionMap
    outputs: list[Hashable]
    rank: int
    read_as: str
    _read_reference: LocalHandle[Callable[[], FlatInputs]] = field(default_factory=LocalHandle)

    @property
    def quantity(self) -> str:
        """The name of what `importance` measures, as a str for a colour bar."""
        return "Correlation with the model's output"

    def __repr__(self) -> str:
        shapes = " and ".join(str(tuple(np.shape(part))) for part in to_tuple(self.importance))
        return (
            f"HaufeResult: {len(self.outputs)} pattern(s) of shape {shapes}, rank {self.rank}\n"
            f"  outputs: {format_list(self.outputs, 8)}, read as {self.read_as}"
        )


@fill_doc
class Haufe(Attribution):
    """Compute activation patterns: the features that carry the decoded signal.

    The patterns are the least-squares linear forward model from the model's scores to the data.
    Unlike weights and BoCSoR, they are zero for a feature that only serves to cancel noise.

    Parameters
    ----------
    forward_func : callable
        The model, from a batch of inputs to outputs of shape (n_samples, n_outputs).
    reference : Tensor, ndarray, DataFrame, tuple of them, or DataLoader
        The data, of shape (n_samples, ...). It is read once per call, in batches, so it may be a
        memory map. A ``DataLoader`` yields ``inputs`` or ``(inputs, labels)``.
    outputs : {"classes", "independent"}, optional
        ``"classes"`` takes log-odds and subtracts the mean over classes, which a classifier
        ignores. ``"independent"`` takes the outputs unchanged, for regression and multi-label
        heads. The default is ``"independent"`` for a wrapped regressor and otherwise ``"classes"``;
        with that default, a model whose largest output is the same for all rows raises an error.

    References
    ----------
    %(haufe)s

    Examples
    --------
    %(suppressor_example)s
    >>> from torch_bocsor import Haufe
    >>> Haufe(lambda x: x[:, 0] - x[:, 1], data).attribute_global().patterns
    tensor([[1., 0.]])
    """

    def __init__(
        self,
        forward_func: ForwardFunc,
        reference: "InputData | DataLoader",
        *,
        outputs: OutputKind | None = None,
    ) -> None:
        forward_func = adapt_forward_func(forward_func, reference)
        super().__init__(forward_func)
        check_choice(outputs, (None, *get_args(OutputKind)), "outputs")
        if outputs == "classes" and is_regressor(forward_func):
            raise ValueError(
                '`outputs` is "classes", but the estimator is a regressor. Omit `outputs`.'
            )
        default: OutputKind = "independent" if is_regressor(forward_func) else "classes"
        self.outputs = outputs or default
        self._outputs_are_assumed = outputs is None and get_class_values(forward_func) is None
        self._reference = BatchReader(reference, "reference")
        self._cache: ReferenceCache | None = None  # set by `compare` and `cross_explain`

    def __repr__(self) -> str:
        return f"Haufe(outputs={self.outputs!r})"

    @log_usage()
    def attribute(
        self,
        inputs: InputData,
        target: "Target | None" = None,
        additional_forward_args: object = None,
    ) -> AttributionMap:
        """Return the pattern of each row's target.

        Parameters
        ----------
        inputs : Tensor, ndarray, DataFrame or tuple of them
            The rows, of shape (n_inputs, ...), each shaped like a reference row.
        target : int, class value, list or Tensor, optional
            The output column, or a wrapped estimator's class, in any of Captum's forms. None
            selects each row's predicted class. A one-column classifier has targets 0 and 1, whose
            patterns are opposite.
        additional_forward_args : object, optional
            Further arguments of the model. A tensor with one row per *reference* row is indexed
            along with the reference, and anything else is passed unchanged.

        Returns
        -------
        Tensor, DataFrame or tuple
            One pattern per row, in the shape of `inputs`. A DataFrame gives a DataFrame.

        Raises
        ------
        ValueError
            If `target` is None, and there are several independent outputs.
        """
        forward_args = self._parse_forward_args(additional_forward_args)
        statistics = ReferenceStatistics.merge([self._read_reference(forward_args)])
        data = prepare_inputs(inputs, statistics.input_spec, self.forward_func)
        patterns = self._compute_patterns(statistics).patterns
        shape = statistics.output_shape
        if self.outputs == "classes" and len(patterns) == 1:  # one column encodes two classes
            patterns = torch.cat([-patterns, patterns])
            shape = (2, *shape[1:])
        if target is not None:
            target = align_to_index(target, data.row_names, "target")
            indices = torch.as_tensor(
                to_target_indices(target, len(data), shape, self.forward_func)
            )
        elif len(patterns) == 1:
            indices = torch.zeros(len(data), dtype=torch.long)
        else:
            indices = self._predict_classes(data, forward_args, statistics)
        patterns = patterns.to(data.flat.device, promote_to_float32(data.flat.dtype))
        return data.spec.to_attribution_map(take_rows(patterns, indices), data.row_names)

    @fill_doc
    def attribute_global(
        self,
        *,
        additional_forward_args: object = None,
        show_progress: bool = False,
        process_group: "ProcessGroup | None" = None,
    ) -> HaufeResult:
        """Compute the pattern of each output, and one importance map.

        Parameters
        ----------
        %(additional_forward_args)s
        %(show_progress)s
        process_group : torch.distributed.ProcessGroup, optional
            Ranks that each hold their own shard of the reference. Every rank gets the result for
            all shards together.

        Returns
        -------
        HaufeResult
            The `patterns`, of shape (n_outputs, ...), and `importance`, in the shape of one row.
        """

        def read_shard(_: RankInfo) -> ReferenceStatistics | None:
            forward_args = self._parse_forward_args(additional_forward_args)
            shard = self._read_reference(forward_args, show_progress)
            return shard if shard is None or process_group is None else shard.to_cpu()

        shards = run_and_all_gather(read_shard, process_group)
        statistics = ReferenceStatistics.merge(shards)
        local_shard = shards[get_rank_info(process_group).rank]
        device = local_shard.device if local_shard else torch.device("cpu")
        *flat_maps, rank = self._compute_patterns(statistics)
        names = get_class_names(self.forward_func, statistics.n_outputs)
        patterns, correlations, importance, statistic = (
            statistics.input_spec.to_attribution_map(flat.to(device, statistics.dtype), names)
            for flat in flat_maps
        )
        read_as = describe_outputs(statistics, self.outputs)
        input_names = get_input_names(self.forward_func, ForwardArgs(additional_forward_args, None))
        reference: LocalHandle[Callable[[], FlatInputs]] = LocalHandle(
            partial(self._reference.read_all, input_names)
        )
        return HaufeResult(
            patterns, correlations, importance, statistic, names, rank, read_as, reference
        )

    def _parse_forward_args(self, args: object) -> ForwardArgs:
        forward_args = ForwardArgs(args, self._reference.n_rows)
        if forward_args.has_per_row_tensors and not self._reference.is_sequential:
            raise ValueError(
                "`additional_forward_args` holds a tensor with one row per reference row, but the "
                "DataLoader does not read them in order. Use `shuffle=False`."
            )
        return forward_args

    def _read_reference(
        self, forward_args: ForwardArgs, show_progress: bool = False
    ) -> ReferenceStatistics | None:
        return accumulate_statistics(
            self.forward_func,
            self._reference,
            forward_args,
            self.outputs,
            show_progress,
            self._cache,
        )

    def _compute_patterns(self, statistics: ReferenceStatistics) -> PatternMaps:
        if self.outputs == "classes" and self._outputs_are_assumed:
            check_class_outputs(statistics)
        return compute_patterns(statistics, self.outputs)

    def _predict_classes(
        self, data: FlatInputs, forward_args: ForwardArgs, statistics: ReferenceStatistics
    ) -> Tensor:
        if self.outputs == "independent":
            raise ValueError(
                '`target` is None, but `outputs` is "independent", so there is no predicted class. '
                "Pass `target`."
            )
        if forward_args.has_per_row_tensors and len(data) != self._reference.n_rows:
            raise ValueError(
                f"`target` is None, but the {len(data)} rows of `inputs` cannot be classified: "
                f"`additional_forward_args` holds a tensor for the {self._reference.n_rows} "
                "reference rows. Pass `target`."
            )
        with prepare_model(self.forward_func, data, forward_args) as model:
            outputs = model.forward_in_batches(data.flat)
            check_no_nan(outputs, model.arange(len(data)))
        return predict_classes(OutputTransform(statistics.has_probabilities).to_scores(outputs))
