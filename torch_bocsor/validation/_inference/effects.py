"""The direction and size of each feature's effect: its partial correlation with the target."""

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._data.tensors import promote_to_float32
from torch_bocsor._utils.memory import get_batch_memory_budget
from torch_bocsor.validation._design import Design
from torch_bocsor.validation._inference.confounds import Confounds
from torch_bocsor.validation._inference.residuals import compute_basis


def compute_partial_correlations(flat: Tensor, design: Design, confounds: Confounds) -> Tensor:
    """Return (targets, features) correlations given the confounds and strata; 0 if undefined."""
    dtype = promote_to_float32(flat.dtype)
    basis = compute_basis(confounds.add_strata(design).to_matrix(), np.ones(len(flat)))
    targets = design.encode_targets(design.label_codes)
    targets -= basis @ (basis.T @ targets)
    targets /= np.linalg.norm(targets, axis=0).clip(min=1e-9)
    on_device = (torch.from_numpy(item).to(dtype).to(flat.device) for item in (basis, targets.T))
    basis_tensor, target_tensor = on_device
    correlations = []
    width = max(32, get_batch_memory_budget(flat.device) // (4 * len(flat) * dtype.itemsize))
    for tile in flat.split(width, dim=1):
        values = tile.to(dtype) - tile[0]
        min_norms = 1e-5 * values.square().sum(dim=0).sqrt_()  # anything smaller is rounding
        values.addmm_(basis_tensor, basis_tensor.T @ values, alpha=-1)
        norms = values.square().sum(dim=0).sqrt_()
        correlations.append(torch.where(norms > min_norms, target_tensor @ values / norms, 0))
    return torch.cat(correlations, dim=1)
