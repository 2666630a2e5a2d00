"""The affine-prefix backend: a swap adds one row of a Jacobian to the first layers' outputs."""

from collections.abc import Sequence
from functools import cached_property, reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_bocsor._affine_prefix.graph import NotAffineError, get_constants
from torch_bocsor._affine_prefix.tracing import replay_graph, trace_affine_prefix
from torch_bocsor._bocsor.backends.differentiable import NominalCosts, TorchBackend
from torch_bocsor._bocsor.points import Counterfactuals, Points
from torch_bocsor._bocsor.reference import BackendInputs
from torch_bocsor._data.groups import FeatureGroups
from torch_bocsor._data.tensors import multiply_transposed, take_rows
from torch_bocsor._model.cost_model import MULTIPLY_ADDS_PER_SECOND
from torch_bocsor._model.outputs import are_outputs_close
from torch_bocsor._utils.memory import (
    check_memory,
    get_batch_memory_budget,
    is_out_of_memory,
    retry_on_out_of_memory,
)

_MAX_FREE_JACOBIAN_SIZE = 2**25
"""The number of Jacobian entries that is allowed however few weights the model has."""


class AffinePrefixBackend(TorchBackend):
    """The activations are the concatenated outputs of the model's first linear layers.

    Raises `NotAffineError`, now or in any later call, where it cannot prove that it is exact.
    """

    name = "fast"

    def __init__(self, inputs: BackendInputs) -> None:
        self.model = model = inputs.model
        sample_indices = model.probe.sample_indices
        sample = model.to_device(take_rows(inputs.ends, sample_indices))
        self._graph = trace_affine_prefix(model, sample, sample_indices)
        self._widths = self._graph.widths
        self._mismatch_flags: list[Tensor] = []
        self._jacobians = self._compute_jacobians(sample)  # each (features, width)
        self._check_against_model(sample, sample_indices)
        self._sorted_jacobians: tuple[FeatureGroups, list[Tensor]] | None = None
        self._activations_have_gradients = True
        has_weight = torch.stack([jacobian.abs().amax(dim=1) > 0 for jacobian in self._jacobians])
        self.is_feature_used = has_weight.any(dim=0).cpu().numpy()
        self.reason = (
            f"the model starts with an affine map from {sample.shape[1]:,} features to "
            f"{sum(self._widths):,}"
        )
        super().__init__(inputs)

    @cached_property
    def costs(self) -> NominalCosts:
        costs = super().costs
        multiply_add_count = self.reference.feature_count * sum(self._widths)
        prefix_seconds = multiply_add_count / MULTIPLY_ADDS_PER_SECOND
        return costs._replace(gradient=costs.gradient + prefix_seconds)

    @retry_on_out_of_memory
    def evaluate_selected_swaps(
        self, points: Points, groups: FeatureGroups, point_indices: Tensor, group_indices: Tensor
    ) -> Tensor:
        deltas = self._compute_feature_deltas(points)
        activations = self._interpolate_activations(points)[1]
        scores = activations.new_empty(len(point_indices), self.reference.class_count)
        for first in range(0, len(point_indices), self.batch_size):
            batch = slice(first, first + self.batch_size)
            rows = point_indices[batch]
            swap, features, offsets = groups.gather_members(group_indices[batch])
            weights = deltas[rows[swap], features]
            shifts = [
                F.embedding_bag(features, jacobian, offsets, mode="sum", per_sample_weights=weights)
                for jacobian in self._jacobians
            ]
            swapped = torch.cat(shifts, dim=1).add_(activations[rows])
            outputs = self._forward_activations(swapped, points.start[rows])
            scores[batch] = self._convert_to_scores(outputs)
        return scores

    def raise_deferred_errors(self) -> None:
        flags = [flag.to(self.model.device) for flag in self._mismatch_flags]
        if flags and torch.stack(flags).any():
            raise NotAffineError("the weights of the model's first layers change from call to call")
        self._mismatch_flags.clear()
        super().raise_deferred_errors()

    @retry_on_out_of_memory
    def _compute_swapped_scores(self, batch: Counterfactuals, groups: FeatureGroups) -> Tensor:
        deltas = self._compute_feature_deltas(batch.points)
        if not groups.is_identity:
            deltas = deltas.index_select(1, groups.feature_indices)
        activations = self._interpolate_activations(batch.points)[1]
        scores = activations.new_empty(len(batch), len(groups), self.reference.class_count)
        # A model call takes a tile of samples × groups.
        tile_width = -(-len(groups) // -(-len(groups) // self.batch_size))
        tile_height = self.batch_size // tile_width
        for left in range(0, len(groups), tile_width):
            columns = slice(left, min(left + tile_width, len(groups)))
            for top in range(0, len(batch), tile_height):
                rows = slice(top, top + tile_height)
                tile = scores[rows, columns]
                layers = self._swap_activations(activations[rows], deltas[rows], groups, columns)
                indices = batch.points.start[rows, None].expand(tile.shape[:2]).reshape(-1)
                outputs = self._replay_model(layers, indices)
                tile[:] = self._convert_to_scores(outputs).view(tile.shape)
        return scores

    def _compute_feature_deltas(self, points: Points) -> Tensor:
        """Return the (points, features) change of each feature when it is swapped."""
        start, point = self.reference.interpolate(points)
        return start.sub_(point)

    def _differentiate_points(self, points: Points) -> tuple[Tensor, Tensor]:
        """Backpropagate to the activations, and multiply by the Jacobians to skip the prefix."""
        if self._activations_have_gradients:
            activations = self._interpolate_activations(points)[1]
            layers = [layer.requires_grad_() for layer in activations.split(self._widths, dim=1)]
            try:
                with torch.enable_grad():
                    # The model may write to a layer's output, which autograd refuses for a leaf.
                    outputs = self._replay_model([layer.clone() for layer in layers], points.start)
                    scores, gradients = self._backpropagate_margins(outputs, layers, points)
            except (RuntimeError, NotAffineError) as error:
                if is_out_of_memory(error):
                    raise
                self._activations_have_gradients = False  # TorchScript, for one, detaches them
            else:
                pairs = zip(gradients, self._jacobians, strict=True)
                return scores, reduce(Tensor.add_, (multiply_transposed(*pair) for pair in pairs))
        return super()._differentiate_points(points)

    def _swap_activations(
        self, activations: Tensor, deltas: Tensor, groups: FeatureGroups, columns: slice
    ) -> list[Tensor]:
        """Return each first layer's (swaps, width) output: its own plus delta × Jacobian row."""
        shape = (len(activations), columns.stop - columns.start, -1)
        swap_count = shape[0] * shape[1]
        buffer = self._get_batch_buffer(swap_count).view(-1)
        outputs = buffer.split([swap_count * width for width in self._widths])
        layers = activations[:, None].split(self._widths, dim=2)
        jacobians = self._get_sorted_jacobians(groups)
        for layer, jacobian, out in zip(layers, jacobians, outputs, strict=True):
            if groups.max_size == 1:
                torch.addcmul(
                    layer, deltas[:, columns, None], jacobian[columns], out=out.view(shape)
                )
            else:
                shifts = self._sum_group_shifts(deltas, jacobian, groups, columns)
                torch.add(layer, shifts.view(shape), out=out.view(shape))
        return [out.view(swap_count, -1) for out in outputs]

    def _sum_group_shifts(
        self, deltas: Tensor, jacobian: Tensor, groups: FeatureGroups, columns: slice
    ) -> Tensor:
        """Sum delta × Jacobian row over the features of each group, in one kernel."""
        first, last = (int(groups.host_offsets[index]) for index in (columns.start, columns.stop))
        row_offsets = (last - first) * self.model.arange(len(deltas))[:, None]
        return F.embedding_bag(
            self.model.arange(first, last).repeat(len(deltas)),
            jacobian,
            (groups.offsets[columns] - first + row_offsets).flatten(),
            mode="sum",
            per_sample_weights=deltas[:, first:last].flatten(),
        )

    def _get_sorted_jacobians(self, groups: FeatureGroups) -> list[Tensor]:
        """Return the Jacobians with their rows sorted by group."""
        if groups.is_identity:
            return self._jacobians
        if self._sorted_jacobians is None or self._sorted_jacobians[0] is not groups:
            rows = [take_rows(jacobian, groups.feature_indices) for jacobian in self._jacobians]
            self._sorted_jacobians = groups, rows
        return self._sorted_jacobians[1]

    def _compute_jacobians(self, sample: Tensor) -> list[Tensor]:
        layers = self._graph.layers
        weight_count = sum(c.numel() for layer in layers for c in get_constants(layer.args))
        size = sample.shape[1] * sum(self._widths)
        if size > max(_MAX_FREE_JACOBIAN_SIZE, 4 * weight_count):
            raise NotAffineError("the Jacobian of the model's affine prefix would be too large")
        check_memory(
            size * sample.element_size(),
            sample.device,
            "The Jacobian of the model's first layers",
            'Pass `method="dense"`, which does not need it.',
        )
        try:
            return [self._graph.compute_jacobian(layer, sample) for layer in layers]
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise NotAffineError(f"the affine prefix cannot be differentiated: {error}") from error

    def _encode_samples(self, samples: Tensor) -> Tensor:
        model = self.model
        sample_bytes = samples.shape[1] * model.dtype.itemsize * len(self._graph.nodes)
        size = max(64, get_batch_memory_budget(model.device) // sample_bytes)
        activations = self._jacobians[0].new_empty(len(samples), sum(self._widths))
        for batch, out in zip(samples.split(size), activations.split(size), strict=True):
            inputs = model.input_spec.unflatten(model.to_device(batch))
            out[:] = self._graph.compute_activations(inputs)
        return activations

    def _forward_activations(self, activations: Tensor, sample_indices: Tensor) -> Tensor:
        return self._replay_model(activations.split(self._widths, dim=1), sample_indices)

    def _replay_model(self, layers: Sequence[Tensor], sample_indices: Tensor) -> Tensor:
        if len(sample_indices) == 1:  # PyTorch dispatches other operations for a batch of one
            doubled = [layer.repeat(2, 1) for layer in layers]
            return self._replay_model(doubled, sample_indices.repeat(2))[:1]
        return replay_graph(self._graph, self.model, layers, sample_indices, self._mismatch_flags)

    def _check_against_model(self, sample: Tensor, indices: Tensor) -> None:
        """Swap every other feature between two samples, as a second guard beside the trace."""
        mixed = sample.clone()
        mixed[:, ::2] = sample.flip(0)[:, ::2]
        shifts = torch.cat([(mixed - sample) @ jacobian for jacobian in self._jacobians], dim=1)
        outputs = self._forward_activations(self._encode_samples(sample) + shifts, indices)
        if not are_outputs_close(self.model(mixed, indices), outputs, loose=True):
            raise NotAffineError("the affine prefix disagreed with the model on a sample")
