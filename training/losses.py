"""Losses and regularisers, as functions of unit vectors.

Candidate i of [C, D] answers anchor i of [B, D]. Every other candidate is a negative, unless
`excluded` [B, C] marks it. The contrastive losses give one value for each anchor.
"""

import torch
from torch import Tensor
from torch.nn import functional


def info_nce(
    anchors: Tensor,
    candidates: Tensor,
    excluded: Tensor,
    temperature: Tensor | float,
    symmetric: bool,
) -> Tensor:
    logits = anchors @ candidates.T / temperature
    logits = logits.masked_fill(excluded & ~_answers(logits), -torch.inf)
    targets = torch.arange(len(anchors), device=logits.device)
    losses = functional.cross_entropy(logits, targets, reduction="none")
    if not symmetric:
        return losses
    back = functional.cross_entropy(logits[:, : len(anchors)].T, targets, reduction="none")
    return (losses + back) / 2


def triplet(anchors: Tensor, candidates: Tensor, excluded: Tensor, margin: float) -> Tensor:
    """The mean hinge over the negatives that come within the margin of the positive."""
    cosines = anchors @ candidates.T
    hinges = (cosines - cosines.diagonal()[:, None] + margin).relu()
    hinges = hinges.masked_fill(excluded | _answers(cosines), 0)
    return hinges.sum(dim=1) / (hinges > 0).sum(dim=1).clamp(min=1)


def same_type(vectors: Tensor, types: Tensor, excluded: Tensor, temperature: float) -> Tensor:
    """−log of the chance that a vector's soft nearest neighbour has its type.

    One near member is enough, so a type is not pressed into a point. `types` [B] is negative
    where unknown, and `excluded` [B, B] marks pairs of one entity.
    """
    compared = (types >= 0) & (types >= 0)[:, None] & ~excluded & ~_answers(excluded)
    alike = compared & (types == types[:, None])
    # A finite floor, since a row may have nothing to compare with.
    logits = (vectors @ vectors.T / temperature).masked_fill(~compared, -1e4)
    each = logits.logsumexp(dim=1) - logits.masked_fill(~alike, -1e4).logsumexp(dim=1)
    return (each * alike.any(dim=1)).mean()


def alignment(anchors: Tensor, positives: Tensor) -> Tensor:
    return (anchors - positives).square().sum(dim=1).mean()


def uniformity(vectors: Tensor) -> Tensor:
    """log mean exp(−2‖x − y‖²) over distinct pairs."""
    cosines = vectors @ vectors.T
    kernel = (4 * cosines - 4).exp().masked_fill(_answers(cosines), 0)
    return (kernel.sum() / (len(vectors) * (len(vectors) - 1))).log()


def orthogonality(vectors: Tensor) -> Tensor:
    """Squared distance of the covariance from I / D, which is that of the whole sphere.

    It is taken about the origin. About the mean, a narrow cone would score well.
    """
    count, width = vectors.shape
    identity = torch.eye(width, device=vectors.device)
    return (vectors.T @ vectors / count - identity / width).square().sum()


def _answers(scores: Tensor) -> Tensor:
    return torch.eye(*scores.shape, dtype=torch.bool, device=scores.device)
