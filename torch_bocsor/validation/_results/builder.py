"""Combine the results of a study's folds and tests into a `Study`."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch

from torch_bocsor._data.inputs import AttributionMap, InputData, flatten_inputs
from torch_bocsor._utils.handles import LocalHandle
from torch_bocsor._utils.messages import format_list, warn
from torch_bocsor.validation._attribution import SignedAttribution
from torch_bocsor.validation._design import Design
from torch_bocsor.validation._fold import (
    FoldConfig,
    FoldResult,
    average_folds,
    get_chance_level,
)
from torch_bocsor.validation._inference.effects import compute_partial_correlations
from torch_bocsor.validation._inference.model_use import BlockScores
from torch_bocsor.validation._inference.plan import InferencePlan
from torch_bocsor.validation._inference.score_tests import (
    ScoreTest,
    ScoreTestSettings,
    run_association_test,
    run_model_use_tests,
)
from torch_bocsor.validation._p_values import PermutationResult
from torch_bocsor.validation._refit_test import RefitTests
from torch_bocsor.validation._refits.executor import RefitExecutor
from torch_bocsor.validation._results.description import create_titles, describe_study
from torch_bocsor.validation._results.fold_models import FoldModels
from torch_bocsor.validation._results.metrics import (
    METRIC_TITLES,
    HeldOutOutputs,
    compute_metrics,
    describe_caution,
)
from torch_bocsor.validation._results.study import Study
from torch_bocsor.validation._splits import CrossValidation, Fold


class StudyBuilder:
    """Averages the folds, and collects the tests of their maps."""

    def __init__(
        self,
        settings: ScoreTestSettings,
        config: FoldConfig,
        executor: RefitExecutor,
        folds: list[Fold],
        results: list[FoldResult],
        inputs: InputData,
    ) -> None:
        _warn_if_maps_missing(config, results)
        self._settings, self._config, self._executor = settings, config, executor
        self._folds, self._results, self._inputs = folds, results, inputs
        self._flat = flatten_inputs(inputs, "inputs").flat
        self.scores = np.array([result.score for result in results])
        zeros = torch.zeros(self._flat.shape[1], device="cpu")
        self._empty = SignedAttribution(
            zeros, zeros, two_sided=True, spec=config.spec, settings="no fold has a boundary"
        )
        self._means = dict.fromkeys(config.methods, self._empty) | average_folds(results)
        design, confounds = settings.design, settings.confounds
        self._effects = compute_partial_correlations(self._flat, design, confounds).cpu()
        self._tests: dict[str, PermutationResult] = {}
        self._score_p: float | None = None
        self._score_permutation_count = self._block_count = 0

    @property
    def untested_maps(self) -> dict[str, SignedAttribution]:
        return {name: mean for name, mean in self._means.items() if name not in self._tests}

    def add_score_tests(self, plan: InferencePlan, block_scores: list[BlockScores]) -> None:
        """Run the tests that need no further fit."""
        settings = self._settings
        tests: dict[str, ScoreTest] = {}
        if plan.model_use is not None:
            tests, self._score_p = run_model_use_tests(settings, plan.model_use, block_scores)
            self._score_permutation_count = settings.n_permutations
            self._block_count = len(block_scores)
        kinds = self._results[0].test_kinds
        names = [name for name, kind in kinds.items() if kind == "association"]
        if names and plan.association is not None:
            association_test = run_association_test(settings, plan.association, self._flat)
            tests |= dict.fromkeys(names, association_test)
        for name, test in tests.items():
            mean, device = self._means[name], self._executor.device
            self._tests[name] = test.to_result(mean, self._effects, device)

    def add_refit_tests(self, refit_tests: RefitTests) -> None:
        self._tests |= refit_tests.tests
        if self._score_p is None:
            _, self._score_p, self._score_permutation_count = refit_tests

    def build_study(self, cv: CrossValidation | None) -> Study:
        """Return the study. `cv` is None if the model was trained elsewhere."""
        settings, results, means = self._settings, self._results, self._means
        design, unflatten = (
            settings.design,
            partial(self._empty.unflatten, device=self._executor.device),
        )
        decision_scores = [np.asarray(result.decision_scores) for result in results]
        outputs = [
            HeldOutOutputs(fold.test_indices, result.predictions, scores)
            for fold, result, scores in zip(self._folds, results, decision_scores, strict=True)
        ]
        metrics = compute_metrics(design, settings.confounds, self._folds, outputs)
        chance = get_chance_level(design)
        caution = describe_caution(metrics, chance, self._score_p, self._score_permutation_count)
        if caution:
            warn(caution)
        predictions, labels = _merge_predictions(design, self._folds, results), design.labels
        if (row_names := self._executor.row_names) is not None:
            predictions, labels = pd.Series(predictions, row_names), pd.Series(labels, row_names)
        fold_maps = {
            name: torch.stack(
                [item.attributions.get(name, self._empty).importance for item in results]
            )
            for name in means
        }
        classes = design.classes.tolist()
        class_maps = {
            name: [mean.select_class(index).importance for index in range(len(classes))]
            for name, mean in means.items()
        }
        signed_maps = {}
        for name, mean in means.items():
            values = torch.stack(class_maps[name]) if len(classes) > 2 else mean.importance
            signed_maps[name] = torch.where(self._effects < 0, 0 - values, values)

        def label_targets(maps: torch.Tensor) -> "AttributionMap | dict[Hashable, AttributionMap]":
            parts = list(map(unflatten, maps))
            return parts[0] if len(parts) == 1 else dict(zip(classes, parts, strict=True))

        tests = {name: self._tests[name] for name in means if name in self._tests}
        models = [result.model.model for result in results]
        config = replace(self._config, squared_distances=None)
        fold_models = FoldModels(models, self._inputs, design, config, self._folds, decision_scores)
        titles = create_titles({name: mean.method_name for name, mean in means.items()})
        return Study(
            task=design.task,
            classes=classes,
            labels=labels,
            scores=self.scores,
            metric=METRIC_TITLES[metrics.index[0]],
            chance=chance,
            metrics=metrics,
            splits=[(train, test) for train, test in self._folds],
            decision_scores=decision_scores,
            predictions=predictions,
            importance={name: unflatten(mean.importance) for name, mean in means.items()},
            statistic={name: unflatten(mean.statistic) for name, mean in means.items()},
            effect=label_targets(self._effects),
            signed_importance={name: label_targets(maps) for name, maps in signed_maps.items()},
            class_importance={
                name: dict(zip(classes, map(unflatten, maps), strict=True))
                for name, maps in class_maps.items()
            },
            titles=titles,
            quantities={name: mean.quantity for name, mean in means.items()},
            folds={name: unflatten(maps) for name, maps in fold_maps.items()},
            tests=tests,
            score_p=self._score_p,
            caution=caution,
            settings={name: mean.settings for name, mean in means.items()},
            seconds=pd.DataFrame([result.seconds for result in results]).sum().to_dict(),
            _group_ids=None if self._config.feature_mask is None else settings.group_ids,
            _description=describe_study(
                settings,
                self._config,
                cv,
                results,
                tests,
                titles,
                metrics,
                caution,
                self._score_p,
                self._score_permutation_count,
                self._block_count,
            ),
            _fold_models=LocalHandle(fold_models),
        )


def _merge_predictions(design: Design, folds: list[Fold], results: list[FoldResult]) -> np.ndarray:
    """Return each row's prediction: the mean or majority if it was held out several times."""
    indices = np.concatenate([fold.test_indices for fold in folds])
    predictions = np.concatenate([result.predictions for result in results])
    if len(indices) == len(design):
        return predictions[np.argsort(indices)]
    by_row = pd.Series(predictions).groupby(indices)
    if design.task == "regression":
        return by_row.mean().to_numpy()
    return by_row.agg(lambda votes: votes.mode().iloc[0]).to_numpy()


def _warn_if_maps_missing(config: FoldConfig, results: list[FoldResult]) -> None:
    for name in config.methods:
        missing = [index for index, result in enumerate(results) if name not in result.attributions]
        if missing:
            warn(
                f"The method {name!r} has no map for folds {format_list(missing)}, whose models "
                "predict one class or one value, or have no swap that crosses the boundary. Its "
                f"mean is over the other {len(results) - len(missing)} fold(s)."
            )
