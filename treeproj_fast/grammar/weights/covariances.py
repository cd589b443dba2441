"""A Gaussian's spread, as the numbers along the last axis of a ``log_sigma``.

A spherical one has one log σ, and a diagonal one d. A full one has d(d - 1) / 2 shears after those:
its covariance is A Aᵀ, where A is diag(σ) times the unit lower triangle that holds them by rows.
Shears change no determinant.
"""

import torch
from torch import Tensor

from treeproj_fast.grammar.settings import Covariance


def spread_size(covariance: Covariance, dimensions: int) -> int:
    sizes = {"spherical": 1, "diagonal": dimensions, "full": dimensions * (dimensions + 1) // 2}
    return sizes[covariance]


def log_volume(spread: Tensor, dimensions: int) -> Tensor:
    """The sum of log σ over the dimensions."""
    return spread[..., :dimensions].expand(*spread.shape[:-1], dimensions).sum(-1)


def matrix(spread: Tensor, dimensions: int, power: int = 1) -> Tensor:
    """[..., d, d]: A Aᵀ, with each σ raised to ``power``."""
    factor = torch.eye(dimensions, device=spread.device).repeat(*spread.shape[:-1], 1, 1)
    if spread.shape[-1] > dimensions:
        rows, columns = torch.tril_indices(dimensions, dimensions, -1, device=spread.device)
        factor[..., rows, columns] = spread[..., dimensions:]
    factor = (power * spread[..., :dimensions, None]).exp() * factor
    return factor @ factor.mT


def lower_triangle(matrices: Tensor) -> Tensor:
    size = matrices.shape[-1]
    rows, columns = torch.tril_indices(size, size, device=matrices.device)
    return matrices.flatten(-2).index_select(-1, rows * size + columns)


def variances(spread: Tensor, dimensions: int) -> Tensor:
    """As many numbers as ``spread`` has: one variance, d, or the covariance's lower triangle."""
    if spread.shape[-1] > dimensions:
        return lower_triangle(matrix(spread, dimensions))
    return (2 * spread).exp()
