"""`confirm_model`: test a trained model, and its maps, on independent data."""

from collections.abc import Mapping

import numpy as np
from sklearn.base import BaseEstimator

from torch_bocsor._data.inputs import InputData, flatten_inputs
from torch_bocsor._data.labels import TaskName
from torch_bocsor._model.interface import ForwardFunc
from torch_bocsor._utils.checks import check_count
from torch_bocsor._utils.docstrings import fill_doc
from torch_bocsor.validation._cross_explain import DEFAULT_METHODS, infer_task
from torch_bocsor.validation._fold import FoldConfig, TrainedModel, evaluate_fold
from torch_bocsor.validation._inference.blocks import create_block
from torch_bocsor.validation._inference.plan import plan_holdout
from torch_bocsor.validation._inference.score_tests import ScoreTestSettings
from torch_bocsor.validation._methods import Methods, parse_methods
from torch_bocsor.validation._refits.executor import RefitExecutor, UserData
from torch_bocsor.validation._results.builder import StudyBuilder
from torch_bocsor.validation._results.study import Study
from torch_bocsor.validation._splits import Fold


@fill_doc
def confirm_model(
    model: ForwardFunc | BaseEstimator,
    inputs: InputData,
    labels: UserData,
    methods: Methods | None = None,
    *,
    groups: UserData = None,
    strata: UserData = None,
    confounds: UserData = None,
    task: TaskName | None = None,
    feature_mask: "InputData | None" = None,
    n_permutations: int = 5000,
    levels: Mapping[str, object] | None = None,
    cluster_threshold: float = 3.1,
    seed: int = 0,
    show_progress: bool = False,
) -> Study:
    """Score, explain and test a trained model on samples that it has never seen.

    Nothing is trained, and all rows form one block of the model-use test. The p-values are valid
    only if no subject of `inputs` took part in training or in selecting the model.

    Parameters
    ----------
    model : callable or estimator
        A trained module or function, or a fitted estimator.
    inputs : Tensor, ndarray, DataFrame or tuple of them
        The test set or second cohort, of shape (n_samples, ...), preprocessed as the model expects.
    %(labels)s
    methods : str, list of str or dict, optional
        As in `compare`; by default ``"expected_bocsor"`` and ``"haufe"``. A Captum method must take
        a baseline.
    %(groups)s
    %(strata)s
    confounds : DataFrame or array-like of shape (n_samples, n_confounds), optional
        As in `cross_explain`, but the model receives `inputs` unchanged. The tests and
        `study.effect` adjust for them.
    %(task)s
    %(feature_mask)s
    n_permutations : int, default=5000
        The number of draws from each null distribution.
    %(levels)s
    %(cluster_threshold)s
    %(seed)s
    %(show_progress)s

    Returns
    -------
    Study
        A study with a single fold, which holds out every row.

    Examples
    --------
    %(regression_example)s
    >>> from torch_bocsor import confirm_model
    >>> model = Ridge().fit(inputs[:40], age[:40])
    >>> confirmation = confirm_model(model, inputs[40:], age[40:], n_permutations=999)
    >>> (confirmation.tests["expected_bocsor"].p_fwe <= 0.05).nonzero().tolist()
    [[3]]
    """
    check_count(n_permutations, "n_permutations")
    parsed_methods = parse_methods(DEFAULT_METHODS if methods is None else methods)
    data = flatten_inputs(inputs, "inputs")
    executor = RefitExecutor(inputs, labels, groups, strata, task or infer_task(model), seed)
    design = executor.design
    settings = ScoreTestSettings.from_arguments(
        data,
        executor,
        feature_mask,
        confounds,
        levels,
        n_permutations,
        cluster_threshold,
        seed,
        show_progress,
    )
    fold = Fold(np.arange(0), np.arange(len(design)))
    block = create_block(*fold, executor.rng)
    plan = plan_holdout(settings, [block], data, requires_holdout=True)
    config = FoldConfig(
        parsed_methods, feature_mask, data.spec, "held_out", settings.confounds, True
    )
    trained = TrainedModel(model, design, lambda _: inputs, lambda _: design.labels)
    result = evaluate_fold(trained, config, fold, block)
    assert result.block_scores is not None
    builder = StudyBuilder(settings, config, executor, [fold], [result], inputs)
    builder.add_score_tests(plan, [result.block_scores])
    return builder.build_study(cv=None)
