"""One fold of a study: fit a model, explain it, and score its held-out predictions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import perf_counter
from typing import Literal, TypeAlias

import numpy as np
from captum.attr import Attribution
from scipy.special import logsumexp
from sklearn.base import BaseEstimator
from torch import Tensor

from torch_bocsor._data.inputs import InputData, InputSpec
from torch_bocsor._estimators import EstimatorFunction, from_estimator
from torch_bocsor._model.interface import ForwardFunc, prepare_inputs
from torch_bocsor._model.outputs import check_no_nan
from torch_bocsor._model.targets import NoDecisionBoundaryError
from torch_bocsor._utils.handles import ModelHandle
from torch_bocsor.validation._attribution import SignedAttribution
from torch_bocsor.validation._design import Design
from torch_bocsor.validation._fit import Fit, fit_model, get_encoded_classes, is_estimator
from torch_bocsor.validation._inference.blocks import Block
from torch_bocsor.validation._inference.confounds import ConfoundRemover, Confounds
from torch_bocsor.validation._inference.model_use import (
    BlockScores,
    compute_block_scores,
    get_test_kind,
)
from torch_bocsor.validation._methods import Method, MethodRunner, create_runners
from torch_bocsor.validation._p_values import TestKind
from torch_bocsor.validation._problem import AttributionProblem, decode_outputs
from torch_bocsor.validation._refits.executor import StudyData, UserData
from torch_bocsor.validation._refits.leaks import compute_model_digest
from torch_bocsor.validation._results.metrics import compute_score
from torch_bocsor.validation._splits import Fold

ExplainerFactory: TypeAlias = Callable[[ForwardFunc, UserData, UserData], Attribution]
"""A function that builds an explainer from a fold's model, inputs and labels."""
ExplainOn = Literal["train", "held_out"]


@dataclass(frozen=True)
class FoldConfig:
    """The arguments that every fold shares."""

    methods: Mapping[str, Method | ExplainerFactory]
    feature_mask: "InputData | None"
    spec: InputSpec
    """The shapes and names of the user's features."""
    explain_on: ExplainOn
    confounds: Confounds
    requires_holdout: bool = False
    """Whether a method that only the refit test serves is an error."""
    squared_distances: np.ndarray | None = None
    """Those between all rows of the study, which depend on neither the fold nor the model."""
    is_permuted: bool = False
    """Whether the fold serves a null distribution, which needs only its score and pooled maps."""


@dataclass(frozen=True)
class FoldResult:
    predictions: np.ndarray
    """The predicted class or quantity of each held-out row."""
    score: float
    attributions: dict[str, SignedAttribution]
    """The maps by method name, on the CPU. A method that found no boundary is absent."""
    test_kinds: dict[str, TestKind]
    block_scores: BlockScores | None
    """The values of the model-use test, if this fold is also a sequential block."""
    model_name: str
    model_digest: str | None
    seconds: dict[str, float]
    """The time spent on "training" and on "explaining"."""
    decision_scores: np.ndarray | None
    """As in `Study`; None for permuted labels."""
    model: ModelHandle
    """Empty for permuted labels."""


@dataclass(frozen=True)
class TrainedModel:
    """A model, and the functions from row indices to the data that it takes."""

    model: ForwardFunc | BaseEstimator
    design: Design
    take_inputs: Callable[[np.ndarray], UserData]
    take_user_labels: Callable[[np.ndarray], UserData]
    training_seconds: float = 0.0

    @cached_property
    def forward_func(self) -> ForwardFunc:
        is_function = callable(self.model) and not is_estimator(self.model)
        return self.model if is_function else from_estimator(self.model)

    @cached_property
    def encoded_classes(self) -> np.ndarray | None:
        return get_encoded_classes(self.forward_func, self.design.label_values)

    def take_labels(self, indices: np.ndarray) -> UserData:
        """Return the labels as the model knows them, which may be indices in place of strings."""
        if self.encoded_classes is None:
            return self.take_user_labels(indices)
        return np.searchsorted(self.encoded_classes, self.design.labels[indices])


def run_fold(
    fit: Fit, config: FoldConfig, design: Design, fold: Fold, block: Block | None, data: StudyData
) -> FoldResult:
    """Fit, explain and score one fold, with the (possibly permuted) labels of `design`."""
    trained = _train_model(fit, config, design, fold.train_indices, data)
    return evaluate_fold(trained, config, fold, block)


def run_block(
    fit: Fit, config: FoldConfig, design: Design, block: Block, data: StudyData
) -> BlockScores:
    """Fit a model to the earlier blocks, and compute the values of the model-use test."""
    trained = _train_model(fit, config, design, block.train_indices, data)
    methods = _create_methods(config, trained, block.train_indices)
    problem = create_problem(trained, config, block.test_indices)
    return _score_block(design, problem, methods, block)


def evaluate_fold(
    trained: TrainedModel, config: FoldConfig, fold: Fold, block: Block | None
) -> FoldResult:
    """Explain a model, and score its predictions for the held-out rows."""
    start_time = perf_counter()
    indices = fold.train_indices if config.explain_on == "train" else fold.test_indices
    problem = create_problem(trained, config, indices)
    methods = _create_methods(config, trained, indices)
    test_kinds = {name: get_test_kind(method) for name, method in methods.items()}
    design, is_permuted = trained.design, config.is_permuted
    columns = _find_class_columns(design, problem, indices)
    if len(columns) > 2 and not is_permuted:
        problem = replace(problem, needs_class_maps=True)
    # True and permuted labels are recentred by the same rule, which keeps the refit test exact.
    runners = create_runners(methods, problem, recenter=not problem.is_regression)
    if config.requires_holdout:
        _check_test_kinds(test_kinds)
    attributions = {
        name: attribution.align_features(config.spec, None, "inputs")
        for name, runner in runners.items()
        if (attribution := _run_method(runner, columns)) is not None
    }
    outputs = _compute_outputs(problem, trained.take_inputs(fold.test_indices))
    transform, is_regression = problem.output_transform, problem.is_regression
    predictions = decode_outputs(outputs, transform, problem.forward_func, is_regression)
    if trained.encoded_classes is not None:
        predictions = trained.encoded_classes[predictions.astype(int)]
    seconds = {"training": trained.training_seconds, "explaining": perf_counter() - start_time}
    block_scores = None
    if block is not None:
        block_problem = problem
        if not np.array_equal(indices, block.test_indices):
            block_problem = create_problem(trained, config, block.test_indices)
        block_scores = _score_block(design, block_problem, methods, block)
    return FoldResult(
        predictions=predictions,
        score=compute_score(design.labels[fold.test_indices], predictions, is_regression),
        attributions=attributions,
        test_kinds=test_kinds,
        block_scores=block_scores,
        model_name=_get_model_name(trained.model),
        model_digest=None
        if is_permuted
        else compute_model_digest(trained.model, problem.cache.outputs),
        seconds=seconds,
        decision_scores=None if is_permuted else _to_decision_scores(problem, outputs, columns),
        model=ModelHandle(None if is_permuted else trained.model),
    )


def average_folds(results: list[FoldResult]) -> dict[str, SignedAttribution]:
    """Average each method's maps over the folds that have one. Omit a method with none."""
    return {
        name: SignedAttribution.average(attributions)
        for name in results[0].test_kinds
        if (attributions := collect_attributions(results, name))
    }


def collect_attributions(results: list[FoldResult], name: str) -> list[SignedAttribution]:
    """Return the maps of the method `name`, from the folds that have one."""
    return [result.attributions[name] for result in results if name in result.attributions]


def get_chance_level(design: Design) -> float:
    return 1 / len(design.label_values) if design.task == "classification" else 0.0


def create_input_reader(
    take_inputs: Callable[[np.ndarray], UserData], confounds: Confounds, train: np.ndarray
) -> Callable[[np.ndarray], UserData]:
    """Wrap `take_inputs` so that it removes the confounds, with coefficients from `train`."""
    if not confounds:
        return take_inputs
    remover = ConfoundRemover(confounds, take_inputs(train), train)
    return lambda indices: remover.transform(take_inputs(indices), indices)


def _train_model(
    fit: Fit, config: FoldConfig, design: Design, train: np.ndarray, data: StudyData
) -> TrainedModel:
    # Each call returns a new copy, since `fit` may overwrite its own.
    take_inputs = create_input_reader(data.take_inputs, config.confounds, train)
    take_labels = partial(data.take_labels, label_codes=design.label_codes)
    start_time = perf_counter()
    model = fit_model(fit, take_inputs(train), take_labels(train), data.take_groups(train))
    return TrainedModel(model, design, take_inputs, take_labels, perf_counter() - start_time)


def create_problem(
    trained: TrainedModel, config: FoldConfig, indices: np.ndarray
) -> AttributionProblem:
    distances = config.squared_distances
    return AttributionProblem.from_arguments(
        trained.forward_func,
        trained.take_inputs(indices),
        trained.take_labels(indices),
        feature_mask=config.feature_mask,
        task=trained.design.task,
        squared_distances=None if distances is None else distances[np.ix_(indices, indices)],
    )


def _create_methods(
    config: FoldConfig, trained: TrainedModel, indices: np.ndarray
) -> dict[str, Method]:
    """Call the user's functions that build an explainer."""
    return {
        name: method(
            trained.forward_func, trained.take_inputs(indices), trained.take_labels(indices)
        )
        if callable(method)
        else method
        for name, method in config.methods.items()
    }


def _check_test_kinds(test_kinds: dict[str, TestKind]) -> None:
    for name, kind in test_kinds.items():
        if kind == "refit":
            raise ValueError(
                f"The method {name!r} takes no baseline, so it has no test on held-out samples. "
                "Choose one that does, such as 'integrated_gradients', or call `cross_explain` "
                'with `inference="auto"` and without `confounds` and `levels`.'
            )


def _score_block(
    design: Design, problem: AttributionProblem, methods: dict[str, Method], block: Block
) -> BlockScores:
    """`problem` holds the block's held-out rows."""
    columns = _find_class_columns(design, problem, block.test_indices)
    return compute_block_scores(problem, methods, columns, block.partners)


def _find_class_columns(
    design: Design, problem: AttributionProblem, indices: np.ndarray
) -> np.ndarray:
    """Return the score column of each sorted class. `problem` holds the rows at `indices`."""
    if design.task == "regression":
        return np.arange(2)
    columns = np.empty(len(design.label_values), dtype=np.int64)
    columns[design.label_codes[indices]] = problem.class_indices
    return columns[design.class_codes]


def _run_method(runner: MethodRunner, class_columns: np.ndarray) -> SignedAttribution | None:
    """Return the method's map on the CPU, or None if it is undefined or all zero."""
    try:
        attribution = runner().to("cpu")
    except NoDecisionBoundaryError:
        return None
    if attribution.class_maps is not None:
        attribution = replace(attribution, class_maps=attribution.class_maps[class_columns])
    return attribution.drop_reference() if attribution.signed.any() else None


def _compute_outputs(problem: AttributionProblem, inputs: UserData) -> Tensor:
    data = prepare_inputs(inputs, problem.data.spec, problem.forward_func)
    with problem.prepare_model() as model:
        outputs = model.forward_in_batches(data.flat)
        check_no_nan(outputs, model.arange(len(data)))
    return outputs


def _to_decision_scores(
    problem: AttributionProblem, outputs: Tensor, class_columns: np.ndarray
) -> np.ndarray:
    """Return the prediction, or each class's log-odds against the others; of two, the second's."""
    if problem.is_regression:
        return outputs[:, 0].cpu().numpy().astype(float)
    scores = problem.output_transform.to_scores(outputs).nan_to_num().cpu().numpy().astype(float)
    scores = scores[:, class_columns]
    if len(class_columns) == 2:
        return scores[:, 1] - scores[:, 0]
    others = [logsumexp(np.delete(scores, index, 1), 1) for index in range(len(class_columns))]
    return scores - np.stack(others, axis=1)


def _get_model_name(model: object) -> str:
    if isinstance(model, EstimatorFunction):
        model = model.estimator
    if steps := getattr(model, "steps", None):
        return " + ".join(type(step).__name__ for _, step in steps)
    return type(model).__name__ if is_estimator(model) else "PyTorch"
