"""The five steps of BoCSoR (Alfeo et al. 2023), from the reference to each feature's score."""

from torch_bocsor._bocsor.accumulator import ScoreAccumulator, ScoreTotals, check_result_memory
from torch_bocsor._bocsor.backends.base import ExactBackend
from torch_bocsor._bocsor.backends.selection import select_backend
from torch_bocsor._bocsor.counterfactuals import (
    find_counterfactuals,
    split_into_batches,
    split_into_blocks,
)
from torch_bocsor._bocsor.reference import check_two_predicted_classes
from torch_bocsor._bocsor.selectors import SampleSelector
from torch_bocsor._bocsor.settings import Settings
from torch_bocsor._utils.messages import create_progress_bar


def run_bocsor(exact: ExactBackend, selector: SampleSelector, settings: Settings) -> ScoreTotals:
    """Score the features for this rank's shard of the samples that `selector` selects."""
    # 1. Pool the reference samples by class. The backend has predicted them.
    reference, scorer = exact.reference, settings.scorer
    if reference.is_regression:  # its thresholds come from the predictions, whatever the labels
        check_two_predicted_classes(reference)
    check_result_memory(reference, *selector.estimate_result_size(reference), settings)

    # 2. Select the samples near the boundary, each with its partners in the other class.
    selection = selector.select_samples(reference)
    boundary = selection.boundary.get_shard(settings.rank_info)

    accumulator = ScoreAccumulator(exact, selection, boundary, settings)
    backend, backend_info = select_backend(exact, selection, settings)
    with create_progress_bar(settings.name, len(boundary), settings.show_progress) as progress:
        for block in split_into_blocks(backend, boundary):
            # 3. Find the nearest grid point toward the partners that is predicted as their class.
            counterfactuals = find_counterfactuals(backend, boundary, block)
            accumulator.start_block(counterfactuals)
            progress.update(len(block) - len(counterfactuals))

            for batch, groups in split_into_batches(backend, counterfactuals, settings.group_ids):
                # 4. Set one feature at a time back to its value in the boundary sample.
                effects = backend.evaluate_swaps(batch, groups, scorer.needs_class_label(batch))

                # 5. Score each swap by how far it reverts the prediction, and sum the scores.
                scores = scorer.score_swaps(batch, effects, reference.rounding_error)
                accumulator.add_scores(batch, groups, scores)
                progress.update(len(batch))
            backend.raise_deferred_errors()
    return accumulator.get_totals(backend_info)
