"""The sequential test that bounds an image's certified radius. It is statistics only, and runs no model.

With `p` the probability that the network predicts an image's class under noise, the smoothed classifier is constant
within the L2 radius `sigma * ndtri(p)`. The votes are analyzed at a fixed list of pass counts, each with a
Clopper-Pearson bound at an equal fraction of the failure probability. By the union bound, these form a confidence
sequence: all hold together, so the one at which an image stops is valid at every radius, whatever the stopping rule.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri

from hf_roli.options.certification import DEFAULT_FAILURE_PROBABILITY, DEFAULT_MAX_PASSES
from hf_roli.utils.errors import RoliError

type Integers = NDArray[np.int64]
type Floats = NDArray[np.float64]
# Maps image indices and a range of pass numbers to the votes of shape `(images, classes)`, under fresh noise.
type VoteCounter = Callable[[Integers, range], Integers]

# The passes that select the class to certify. The bound must not reuse them.
SELECTION_PASSES = 50
_MIN_STEP, _GROWTH_FACTOR = 50, 1.25
# The most passes that are spent only on telling a prediction from an abstention.
_MAX_ABSTENTION_PASSES = 1000
# The level of the upper bound at which a radius is given up. An error there loses a certificate, and proves nothing.
_FUTILITY_LEVEL = 0.005


def check_sigma(sigma: float) -> None:
    """Raise `RoliError` unless `sigma` is a plausible standard deviation for `[0, 1]` pixels."""
    if not (isinstance(sigma, int | float) and 0 < sigma < math.inf):
        raise RoliError(f"sigma must be a number above zero, in [0, 1] pixels, such as 0.25; got {sigma!r}.")


def _compute_lower_bound(successes: Integers, trials: Integers | int, level: float) -> Floats:
    """The one-sided Clopper-Pearson bound, which exceeds the true probability with probability at most `level`."""
    return np.where(successes > 0, betaincinv(np.maximum(successes, 1), trials - successes + 1, level), 0.0)


@dataclass(frozen=True)
class ImageBounds:
    """The outcome of the test on one image.

    Attributes:
        class_id: The class that the selection passes voted for.
        votes: Its votes in the later passes.
        passes: The number of those later passes.
        radius: The certified radius of that class, or `None` if the smoothed classifier abstains.
        max_radius: An upper confidence bound of the radius that more passes could certify for the image's label. It
            is negative if the label cannot have a majority.
    """

    class_id: int
    votes: int
    passes: int
    radius: float | None
    max_radius: float

    def get_label(self, labels: Sequence[str]) -> str | None:
        """Return the predicted one of the class names `labels`, or `None` for an abstention."""
        return None if self.radius is None else labels[self.class_id]

    def is_certified(self, label: int, radius: float) -> bool:
        """Return whether the prediction is the class id `label`, and is proven constant within `radius`."""
        return self.class_id == label and self.radius is not None and self.radius > radius


@dataclass(frozen=True)
class SequentialTest:
    """The parameters of the test.

    Attributes:
        sigma: The standard deviation of the noise.
        failure_probability: The largest probability that an image's certified radius is too large.
        max_passes: The most passes per image, besides `SELECTION_PASSES`.
        early_stopping: `False` analyzes the votes once, after `max_passes`, which is the procedure of Cohen et al.
    """

    sigma: float
    failure_probability: float = DEFAULT_FAILURE_PROBABILITY
    max_passes: int = DEFAULT_MAX_PASSES
    early_stopping: bool = True

    def __post_init__(self) -> None:
        check_sigma(self.sigma)
        if not 0 < self.failure_probability < 0.5:
            raise RoliError(f"failure_probability must be above 0 and below 0.5; got {self.failure_probability}.")
        if not (isinstance(self.max_passes, int) and self.max_passes > 0):
            raise RoliError(f"max_passes must be an integer above zero; got {self.max_passes!r}.")

    @cached_property
    def analysis_passes(self) -> list[int]:
        """The pass counts at which the votes are analyzed."""
        counts = [min(_MIN_STEP, self.max_passes) if self.early_stopping else self.max_passes]
        while counts[-1] < self.max_passes:
            counts.append(min(_MIN_STEP * math.ceil(counts[-1] * _GROWTH_FACTOR / _MIN_STEP), self.max_passes))
        return counts

    @property
    def _level(self) -> float:
        return self.failure_probability / len(self.analysis_passes)

    @property
    def max_radius(self) -> float:
        """The radius that a unanimous vote of `max_passes` certifies."""
        return float(self.sigma * ndtri(self._level ** (1 / self.max_passes)))

    def check_radius(self, name: str, radius: float) -> None:
        """Raise `RoliError` unless `radius`, the value of the parameter `name`, can be certified."""
        if not (isinstance(radius, int | float) and radius >= 0):
            raise RoliError(f"{name} must be an L2 distance, zero or more; got {radius!r}.")
        if radius >= self.max_radius:
            raise RoliError(
                f"{name}={radius:g} cannot be certified: at sigma={self.sigma:g}, {self.max_passes:,} passes prove "
                f"at most {max(self.max_radius, 0):.3g}. Choose a smaller {name}, or a larger sigma."
            )

    def _compute_radii(self, votes: Integers, passes: Integers | int) -> Floats:
        radii: Floats = self.sigma * ndtri(_compute_lower_bound(votes, passes, self._level))
        return radii

    def _is_undecided(self, votes: Integers, passes: int, radius: float, max_passes: int) -> NDArray[np.bool_]:
        """Whether `radius` is not yet certified, and plausibly will be within `max_passes`."""
        upper_bound = 1 - _compute_lower_bound(passes - votes, passes, _FUTILITY_LEVEL)
        best_votes = votes + np.ceil(upper_bound * max(max_passes - passes, 0)).astype(np.int64)
        is_reachable = self._compute_radii(best_votes, max(max_passes, passes)) > radius
        return is_reachable & (self._compute_radii(votes, passes) <= radius)

    def run(
        self, count_votes: VoteCounter, image_count: int, radii: Sequence[float], labels: Integers | None = None
    ) -> list[ImageBounds]:
        """Sample each image until it is decided at every radius.

        Args:
            count_votes: Runs the network. The passes of an image are numbered from 0, and none is requested twice.
            image_count: The number of images.
            radii: The radii to decide.
            labels: Class ids of shape `(images,)`. An image of another class is sampled only until it is predicted.

        Returns:
            The bounds of each image.
        """
        active = rows = np.arange(image_count)
        selection_votes = count_votes(active, range(SELECTION_PASSES))
        classes, counts = selection_votes.argmax(axis=1), np.zeros_like(selection_votes)
        labels, previous = classes if labels is None else labels, 0
        for total in self.analysis_passes:
            counts[active] += count_votes(active, range(SELECTION_PASSES + previous, SELECTION_PASSES + total))
            votes, is_correct, previous = counts[active, classes[active]], (classes == labels)[active], total
            is_undecided = self._is_undecided(votes, total, 0.0, _MAX_ABSTENTION_PASSES)
            for radius in radii:
                is_undecided |= is_correct & self._is_undecided(votes, total, radius, self.max_passes)
            if not len(active := active[is_undecided]):
                break
        votes, passes = counts[rows, classes], counts.sum(axis=1)
        certified_radii = [radius if radius > 0 else None for radius in self._compute_radii(votes, passes).tolist()]
        max_radii = -self._compute_radii(passes - counts[rows, labels], passes)
        return list(
            map(ImageBounds, classes.tolist(), votes.tolist(), passes.tolist(), certified_radii, max_radii.tolist())
        )
