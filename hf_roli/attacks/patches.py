"""Evaluation attacks that search for the position and the content of a square patch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hf_roli.attacks.norms import PatchNorm

# Maps a batch of images to the value that the attacker maximizes, which is positive for a misclassified image.
type Objective = Callable[[Tensor], Tensor]

_MOMENTUM, _STEP_SIZE = 0.5, 0.5
_NEIGHBOR_DIRECTIONS = [(row, column) for row in (-1, 0, 1) for column in (-1, 0, 1) if row or column]
# The random search moves the patch in every so many queries, and recolors a part of it in the others. Every
# other move is to any position, since shifts alone stay near a local maximum.
_MOVE_INTERVAL = 4


class _Patches(NamedTuple):
    """One patch per image: top left corners `(batch, 2)`, contents `(batch, channels, height, width)`, objectives."""

    corners: Tensor
    contents: Tensor
    objectives: Tensor


def _select_best(candidates: Sequence[_Patches], count: int) -> list[_Patches]:
    """Return the `count` candidates with the largest objectives, which are selected per image."""
    stacked = _Patches(*map(torch.stack, zip(*candidates, strict=True)))
    ranking = stacked.objectives.nan_to_num(math.inf).argsort(dim=0, descending=True, stable=True)[:count]
    rows = torch.arange(ranking.shape[1], device=ranking.device)
    return [_Patches(*(tensor[indices, rows] for tensor in stacked)) for indices in ranking]


class _PatchGrid:
    """The positions of a patch of the fraction `eps` of `images`, and the means to read and write its pixels."""

    def __init__(self, images: Tensor, eps: float) -> None:
        side, (height, width) = int(PatchNorm.compute_side(eps, images.shape)), images.shape[-2:]
        self.images, self.side, self.size = images, side, (min(side, height), min(side, width))
        self.last_corner = torch.tensor([height - self.size[0], width - self.size[1]], device=images.device)
        rows, columns = (torch.arange(length, device=images.device) for length in self.size)
        self._offsets, self._width = (rows[:, None] * width + columns).flatten(), width

    def clamp_corners(self, corners: Tensor) -> Tensor:
        return torch.minimum(corners.clamp(min=0), self.last_corner)

    def crop(self, images: Tensor, corners: Tensor) -> Tensor:
        return images.flatten(2).gather(2, self._get_indices(corners)).view(*images.shape[:2], *self.size)

    def paste(self, corners: Tensor, contents: Tensor, images: Tensor | None = None) -> Tensor:
        images = self.images if images is None else images
        return images.flatten(2).scatter(2, self._get_indices(corners), contents.flatten(2)).view(images.shape)

    def _get_indices(self, corners: Tensor) -> Tensor:
        indices = (corners[:, 0] * self._width + corners[:, 1])[:, None, None] + self._offsets
        return indices.expand(-1, self.images.shape[1], -1)


def compute_gradient(objective: Objective, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values of `objective` at `images`, and its gradient."""
    with torch.enable_grad():
        values = objective(images := images.detach().requires_grad_())
        return values.detach(), torch.autograd.grad(values.sum(), images)[0]


def _optimize_contents(grid: _PatchGrid, objective: Objective, start: _Patches, steps: int) -> _Patches:
    """Run signed gradient ascent with momentum and a decaying step for `steps` passes, and return the best iterate."""
    best, corners, contents, velocity = start, start.corners, start.contents, torch.zeros_like(start.contents)
    for step in range(steps - 1):
        values, gradient = compute_gradient(objective, grid.paste(corners, contents))
        (best,) = _select_best([best, _Patches(corners, contents, values)], 1)
        gradient = grid.crop(gradient, corners)
        velocity = _MOMENTUM * velocity + gradient / (gradient.abs().mean(dim=(1, 2, 3), keepdim=True) + 1e-30)
        contents = (contents + _STEP_SIZE * (1 - step / steps) * velocity.sign()).clamp(0.0, 1.0)
    return _select_best([best, _Patches(corners, contents, objective(grid.paste(corners, contents)))], 1)[0]


def _build_start(corners: Tensor, contents: Tensor) -> _Patches:
    return _Patches(corners, contents, contents.new_full((len(contents),), -math.inf))


def attack_steepest_position(objective: Objective, images: Tensor, eps: float, steps: int) -> Tensor:
    """Optimize the patch that is best for the linearized model. On a linear objective, that is the exact maximum.

    Args:
        objective: The value to maximize.
        images: The clean images, of shape `(batch, channels, height, width)`.
        eps: The patch's fraction of the area.
        steps: The number of passes.

    Returns:
        The patched images.
    """
    grid, gradient = _PatchGrid(images, eps), compute_gradient(objective, images)[1]
    saturated = (images + gradient.sign()).clamp(0.0, 1.0)
    gains = torch.nn.functional.avg_pool2d((gradient * (saturated - images)).sum(dim=1), grid.size, stride=1)
    corners = torch.stack(torch.unravel_index(gains.flatten(1).argmax(dim=1), gains.shape[1:]), dim=1)
    best = _optimize_contents(grid, objective, _build_start(corners, grid.crop(saturated, corners)), steps - 1)
    return grid.paste(best.corners, best.contents)


@dataclass(frozen=True)
class PositionSearch:
    """Successive halving over positions: a step in each cell of a grid, and more at and around the best positions.

    A position is drawn at random within its cell. A regular grid can coincide with the stride of a model's first layer,
    and then misses every patch that straddles two tokens.

    Args:
        grid_size: The number of cells along each axis.
        rounds: For each round after the grid, the number of best positions that it keeps, the neighbors that it adds to
            each, and the passes for each. A neighbor is up to half a cell away, and half as far in each later round.
    """

    grid_size: int
    rounds: tuple[tuple[int, int, int], ...]

    def count_passes(self) -> int:
        """Return the largest number of passes per image."""
        return 1 + 2 * self.grid_size**2 + sum(kept * (1 + added) * steps for kept, added, steps in self.rounds)

    def run(self, objective: Objective, images: Tensor, eps: float) -> Tensor:
        """Return the patched `images`. The arguments are those of `attack_steepest_position`."""
        grid = _PatchGrid(images, eps)
        saturated = (images + compute_gradient(objective, images)[1].sign()).clamp(0.0, 1.0)
        cell_counts = (grid.last_corner + 1).clamp(max=self.grid_size)
        cell_size, candidates = (grid.last_corner + 1) / cell_counts, []
        for cell in torch.cartesian_prod(*(torch.arange(count) for count in cell_counts.tolist())).to(images.device):
            corners = grid.clamp_corners(((cell + torch.rand(len(images), 2, device=images.device)) * cell_size).long())
            candidates.append(
                _optimize_contents(grid, objective, _build_start(corners, grid.crop(saturated, corners)), 2)
            )
        for index, (kept, neighbor_count, steps) in enumerate(self.rounds):
            distance, parents = (cell_size / 2 ** (index + 1)).round().clamp(min=1), _select_best(candidates, kept)
            neighbors = [
                each
                for parent in parents
                for each in _draw_neighbors(grid, parent, saturated, distance, neighbor_count)
            ]
            candidates = [_optimize_contents(grid, objective, start, steps) for start in (*parents, *neighbors)]
        (best,) = _select_best(candidates, 1)
        return grid.paste(best.corners, best.contents)


def _draw_neighbors(
    grid: _PatchGrid, parent: _Patches, filling: Tensor, distance: Tensor, count: int
) -> list[_Patches]:
    """Shift `parent` in `count` different directions. It keeps the shared pixels, and `filling` has the rest."""
    canvas, neighbors = grid.paste(parent.corners, parent.contents, filling), []
    for direction in torch.tensor(_NEIGHBOR_DIRECTIONS)[torch.randperm(len(_NEIGHBOR_DIRECTIONS))[:count]]:
        lengths = (torch.rand(parent.corners.shape, device=distance.device) * distance).long() + 1
        corners = grid.clamp_corners(parent.corners + direction.to(distance.device) * lengths)
        neighbors.append(_build_start(corners, grid.crop(canvas, corners)))
    return neighbors


def search_patch_randomly(
    objective: Callable[[Tensor, Tensor], Tensor], images: Tensor, eps: float, query_limit: int
) -> tuple[Tensor, Tensor]:
    """Run a random search without gradients, after Patch-RS (Croce et al., 2022). An image stops once it is broken.

    Args:
        objective: Maps some patched images, and their rows in `images`, to the values to maximize.
        images: The clean images, of shape `(batch, channels, height, width)`.
        eps: The patch's fraction of the area.
        query_limit: The largest number of queries per image.

    Returns:
        The patched images, and the number of queries of each.
    """
    grid, device = _PatchGrid(images, eps), images.device

    def draw_colors(count: int) -> Tensor:
        return torch.randint(2, (count, images.shape[1], 1, 1), device=device).to(images)

    corners = torch.zeros(len(images), 2, dtype=torch.long, device=device)
    best = _build_start(corners, draw_colors(len(images)).repeat(1, 1, *grid.size))
    query_counts = torch.zeros(len(images), dtype=torch.long, device=device)
    for query in range(query_limit):
        if not len(rows := (best.objectives <= 0).nonzero().flatten()):
            break
        corners, contents, remaining = best.corners[rows], best.contents[rows], 1 - query / query_limit
        if query % (2 * _MOVE_INTERVAL) == 0:
            corners = grid.clamp_corners((torch.rand(len(rows), 2, device=device) * (grid.last_corner + 1)).long())
        elif query % _MOVE_INTERVAL == 0:
            shifts = (2 * torch.rand(len(rows), 2, device=device) - 1) * (grid.last_corner * remaining**2 + 1)
            corners = grid.clamp_corners(corners + shifts.round().long())
        else:
            side = math.ceil(grid.side * remaining**4 * float(torch.rand(())) + 1e-6)
            top, left = (int(torch.randint(max(length - side, 0) + 1, ())) for length in grid.size)
            contents[:, :, top : top + side, left : left + side] = draw_colors(len(rows))
        proposal = _Patches(corners, contents, objective(grid.paste(corners, contents, images[rows]), rows))
        is_accepted = ~(proposal.objectives < best.objectives[rows])
        for tensor, proposed in zip(best, proposal, strict=True):
            tensor[rows[is_accepted]] = proposed[is_accepted]
        query_counts[rows] += 1
    return grid.paste(best.corners, best.contents), query_counts
