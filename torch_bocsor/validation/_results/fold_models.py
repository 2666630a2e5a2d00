"""The trained models of a study, and the deletion curves of their own maps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.explainers import BoCSoR
from torch_bocsor._data.inputs import InputData, flatten_inputs
from torch_bocsor._data.tensors import take_rows
from torch_bocsor._haufe.explainer import Haufe
from torch_bocsor.validation._design import Design
from torch_bocsor.validation._fold import (
    FoldConfig,
    TrainedModel,
    create_input_reader,
    create_problem,
    evaluate_fold,
)
from torch_bocsor.validation._methods import resolve_method
from torch_bocsor.validation._results.deletion import (
    RANDOM_ORDER_COUNT,
    DeletionCurves,
    FeatureDeleter,
)
from torch_bocsor.validation._splits import Fold, create_halves


@dataclass(frozen=True)
class FoldModels:
    """What it takes to run the folds' models again. `inputs` is the user's own object."""

    models: list[Any]
    inputs: InputData
    design: Design
    config: FoldConfig
    folds: list[Fold]
    decision_scores: list[np.ndarray]

    def compute_deletion_curves(
        self,
        fold_maps: dict[str, Tensor],
        titles: dict[str, str],
        fractions: Sequence[float] | None,
        seed: int,
    ) -> DeletionCurves:
        """Average the folds' curves. `fold_maps` has each method's (folds, features) maps."""
        if any(model is None for model in self.models):
            raise ValueError(
                "The study's models cannot be pickled, so they were lost in the workers or the "
                "checkpoints. Run it with `n_jobs=1` and without `checkpoint_directory`."
            )
        rng, curves = np.random.default_rng(seed), []
        # Maps of the held-out rows have seen their labels, so the other rows are explained anew.
        needs_maps = self.config.explain_on == "held_out"
        methods = self.config.methods if needs_maps else {}
        config = replace(self.config, methods=methods, explain_on="train")
        random_count = ceil(RANDOM_ORDER_COUNT / max(len(self.folds), 2))
        for index, (trained, fold, expected_scores) in enumerate(self._restore_folds(rng)):
            result = evaluate_fold(trained, config, fold, None)
            _check_scores_match(np.asarray(result.decision_scores), expected_scores)
            problem = create_problem(trained, config, fold.train_indices)
            maps = {}
            for name, values in fold_maps.items():
                maps[name] = torch.zeros_like(values[0]) if needs_maps else values[index]
                if name in result.attributions:
                    maps[name] = result.attributions[name].importance
                if (order := problem.data.original_indices) is not None:
                    maps[name] = take_rows(maps[name], order)
            deleter, test = FeatureDeleter.from_problem(problem), fold.test_indices
            del problem  # it holds a copy of the training rows
            inputs, labels = trained.take_inputs(test), trained.take_labels(test)
            curves.append(
                deleter.compute_curves(maps, titles, inputs, labels, fractions, rng, random_count)
            )
        return replace(curves[0], scores=sum(item.scores for item in curves) / len(curves))

    def _restore_folds(
        self, rng: np.random.Generator
    ) -> Iterator[tuple[TrainedModel, Fold, np.ndarray]]:
        """Yield each model, its rows for ranking and for scoring, and its recorded scores."""
        data, design = flatten_inputs(self.inputs, "inputs"), self.design

        def take_inputs(indices: np.ndarray) -> InputData:
            return data.spec.to_attribution_map(take_rows(data.flat, indices))

        for model, fold, scores in zip(self.models, self.folds, self.decision_scores, strict=True):
            if len(fold.train_indices):
                reader = create_input_reader(take_inputs, self.config.confounds, fold.train_indices)
                yield TrainedModel(model, design, reader, design.labels.take), fold, scores
            else:  # from `confirm_model`: each half of the rows ranks for the other
                self._check_methods_are_unbound()
                trained = TrainedModel(model, design, take_inputs, design.labels.take)
                halves = create_halves(design, rng)
                for first, second in halves, halves[::-1]:
                    yield trained, Fold(first, second), scores[second]

    def _check_methods_are_unbound(self) -> None:
        for name, method in self.config.methods.items():
            if not callable(method) and isinstance(resolve_method(method)[0], BoCSoR | Haufe):
                raise ValueError(
                    f"`methods[{name!r}]` has a reference of its own, which may hold the rows to "
                    "score. Pass the method by name, or call `compare` on the training data, and "
                    "then `compute_deletion_curves(test_inputs, test_labels)`."
                )


def _check_scores_match(scores: np.ndarray, expected: np.ndarray) -> None:
    if not np.allclose(scores, expected, rtol=1e-2, atol=1e-2 * np.median(np.abs(expected)) + 1e-6):
        raise ValueError(
            "The models no longer give the study's `decision_scores`, so they or `inputs` were "
            "modified after the study. Run it again."
        )
