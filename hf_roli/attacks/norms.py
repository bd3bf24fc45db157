"""One class per norm. To add a threat model, subclass `Norm` and add an instance to `NORMS`."""

import math
from abc import ABC, abstractmethod
from types import MappingProxyType

import torch
import torchattacks
from torch import Tensor
from torch.nn import functional as F


class Norm(ABC):
    """The geometry of a threat model. All tensors have shape `(batch, channels, height, width)`.

    `eps` may be a scalar on the device, and no method synchronizes with the host, so a CUDA graph can capture them.

    Attributes:
        label: The name in logs and reports.
        seed_format: Formats `eps * eps_denominator` for the transfer attack's seeds. Changing it changes results.
        order: The order of the vector norm.
        default_eps: The eps that is used if none is given.
        torchattacks_pgd: The PGD class of torchattacks, if it has one.
        pyautoattack_name: The `norm` argument of pyautoattack's attacks, if they support the norm.
        eps_denominator: eps is displayed as a fraction with this denominator.
        eps_suffix: Follows the displayed numerator.
        eps_axis_label: The label of a plot's axis of numerators.
        eps_limit: The exclusive upper bound of eps.
        eps_limit_reason: Why that is the bound.
        is_convex: Whether the ball is convex, so that perturbations can be blended and rescaled.
        supports_nfgsm: Whether single-step training may use N-FGSM.
        square_attack_tiles: The number of tiles per image height that initialize the Square attack, if any.
    """

    label: str
    seed_format: str
    order: float
    default_eps: float
    eps_axis_label: str
    torchattacks_pgd: type | None = None
    pyautoattack_name: str | None = None
    eps_denominator, eps_suffix = 1, ""
    eps_limit, eps_limit_reason = math.inf, ""
    is_convex, supports_nfgsm = True, False
    square_attack_tiles = 0

    def compute_norms(self, perturbations: Tensor) -> Tensor:
        """Return the norm of each of `perturbations`, with shape `(batch,)`."""
        norms: Tensor = torch.linalg.vector_norm(perturbations.flatten(1), ord=self.order, dim=1)
        return norms

    @abstractmethod
    def compute_diameter(self, value_count: int) -> float:
        """Return the largest distance between two `[0, 1]` images of `value_count` values."""

    @abstractmethod
    def project(self, perturbations: Tensor, clean: Tensor, eps: float | Tensor) -> Tensor:
        """Return the projection of `perturbations` of the `clean` images onto the ball of radius `eps`."""

    @abstractmethod
    def compute_step(
        self, gradient: Tensor, current: Tensor, clean: Tensor, eps: float | Tensor, size: float
    ) -> Tensor:
        """Compute a step of gradient ascent, which the caller projects.

        Args:
            gradient: The gradient at `current`.
            current: The perturbed images.
            clean: The original images.
            eps: The radius of the ball.
            size: The step size, where 1 moves from the center of the ball to its boundary.

        Returns:
            A new tensor to add to `current`.
        """

    def maximize_linear(self, gradient: Tensor, clean: Tensor, eps: float) -> Tensor:
        """Return the images within `eps` of `clean` that have the largest inner product with `gradient`."""
        return (clean + self.compute_step(gradient, clean, clean, eps, 1.0)).clamp(0.0, 1.0)

    def sample_start(self, clean: Tensor, eps: float | Tensor) -> Tensor:
        """Return the random images near `clean` at which PGD with radius `eps` takes its first gradient."""
        noise = torch.empty_like(clean).uniform_(-1, 1).mul_(eps)
        return self.project(noise, clean, eps).add_(clean).clamp(0.0, 1.0)

    def enlarge_for_training[T: (float, Tensor)](self, eps: T) -> T:
        """Return the eps at which a short attack is about as strong as a thorough one at `eps`."""
        return eps

    def describe_extent(self, eps: float, size: tuple[int, ...]) -> str:
        """Return what `eps` amounts to on images of `size` (height, width), if its value does not say so."""
        return ""


class LinfNorm(Norm):
    """Bounds the change of each pixel value."""

    label, seed_format, eps_axis_label = "L-inf", "L-inf {:.4g}/255", "L-inf eps (in units of 1/255)"
    order, default_eps, eps_denominator, eps_suffix = math.inf, 8 / 255, 255, "/255"
    eps_limit, eps_limit_reason = 1.0, "lets an L-inf attack replace the whole image, since pixels are in [0, 1]"
    torchattacks_pgd, pyautoattack_name = torchattacks.PGD, "Linf"
    supports_nfgsm = True

    def compute_diameter(self, value_count: int) -> float:
        return 1.0

    def project(self, perturbations: Tensor, clean: Tensor, eps: float | Tensor) -> Tensor:
        return perturbations.clamp(-eps, eps)  # type: ignore[arg-type]

    def compute_step(
        self, gradient: Tensor, current: Tensor, clean: Tensor, eps: float | Tensor, size: float
    ) -> Tensor:
        return gradient.sign().mul_(eps * size)


def _normalize(gradient: Tensor) -> Tensor:
    return F.normalize(gradient.flatten(1), eps=1e-30).view_as(gradient)


class L2Norm(Norm):
    """Bounds the Euclidean length of the perturbation."""

    label, seed_format, eps_axis_label = "L2", "L2 {:.4g}", "L2 eps"
    order, default_eps = 2, 0.5
    torchattacks_pgd, pyautoattack_name = torchattacks.PGDL2, "L2"
    square_attack_tiles = 5

    def compute_diameter(self, value_count: int) -> float:
        return math.sqrt(value_count)

    def project(self, perturbations: Tensor, clean: Tensor, eps: float | Tensor) -> Tensor:
        return perturbations * (eps / (self.compute_norms(perturbations) + 1e-7)).clamp(max=1).view(-1, 1, 1, 1)

    def compute_step(
        self, gradient: Tensor, current: Tensor, clean: Tensor, eps: float | Tensor, size: float
    ) -> Tensor:
        return _normalize(gradient).mul_(eps * size)


def _compute_limits(directions: Tensor, clean: Tensor) -> Tensor:
    """Return how far each value of `clean` can move along the sign of `directions` within `[0, 1]`."""
    return torch.where(directions > 0, 1 - clean, clean)


def _add_small_noise(clean: Tensor) -> Tensor:
    """A random point of a sparse ball would spend eps on useless pixels, but a KL divergence is flat at `clean`."""
    return torch.empty_like(clean).uniform_(-2 / 255, 2 / 255).add_(clean).clamp(0.0, 1.0)


class L1Norm(Norm):
    """Bounds the sum of the absolute changes, which favors large changes of a few values."""

    label, seed_format, eps_axis_label = "L1", "L1 {:.4g}", "L1 eps"
    default_eps = 12.0
    pyautoattack_name, square_attack_tiles = "L1", 5
    _BISECTION_STEPS, _MAX_ROUNDING_ERROR = 24, 2**-25

    def compute_norms(self, perturbations: Tensor) -> Tensor:
        # `vector_norm` accumulates too large an error on a large image.
        return perturbations.abs().sum(dim=(1, 2, 3))

    def compute_diameter(self, value_count: int) -> float:
        return float(value_count)

    def project(self, perturbations: Tensor, clean: Tensor, eps: float | Tensor) -> Tensor:
        # Onto the ball's intersection with the pixel range: clamping afterwards would waste much of eps (Croce and
        # Hein, 2021). That is a soft threshold, which bisection finds without a sort.
        magnitudes, limits = perturbations.abs(), _compute_limits(perturbations, clean)

        def shrink(thresholds: Tensor) -> Tensor:
            return torch.minimum((magnitudes - thresholds).relu_(), limits)

        def exceeds_eps(thresholds: Tensor) -> Tensor:
            return shrink(thresholds).sum(dim=(1, 2, 3), keepdim=True) > eps

        high = magnitudes.amax(dim=(1, 2, 3), keepdim=True)
        low = torch.zeros_like(high)
        high = high * exceeds_eps(low)
        for _ in range(self._BISECTION_STEPS):
            is_too_low = exceeds_eps(middle := (low + high) / 2)
            low, high = torch.where(is_too_low, middle, low), torch.where(is_too_low, high, middle)
        # Adding it to `clean` rounds each value, and over a whole image those errors could exceed eps.
        return (shrink(high) - self._MAX_ROUNDING_ERROR * (high > 0)).relu_().copysign_(perturbations)

    def compute_step(
        self, gradient: Tensor, current: Tensor, clean: Tensor, eps: float | Tensor, size: float
    ) -> Tensor:
        # Steepest ascent in L1 would change one value. The projection makes a Euclidean step sparse instead, and a
        # perturbation of saturated values has a Euclidean length of about sqrt(eps).
        return _normalize(gradient).mul_(2 * (eps * size) ** 0.5)

    def maximize_linear(self, gradient: Tensor, clean: Tensor, eps: float) -> Tensor:
        order = gradient.abs().flatten(1).argsort(dim=1, descending=True)
        limits = _compute_limits(gradient, clean).flatten(1).gather(1, order)
        # The values with the largest gradient move as far as they can, until eps is spent.
        changes = torch.minimum((eps - (limits.cumsum(dim=1) - limits)).relu(), limits)
        return (clean + changes.scatter(1, order, changes).view_as(clean) * gradient.sign()).clamp(0.0, 1.0)

    def sample_start(self, clean: Tensor, eps: float | Tensor) -> Tensor:
        return _add_small_noise(clean)


class PatchNorm(Norm):
    """Allows any content in one square that covers at most the fraction eps of the image, at any position.

    It is not a norm, and its ball is not convex: the "norm" is the area of the smallest square around the changes.
    """

    label, seed_format, eps_axis_label = "patch", "patch {:.4g}%", "patch area (% of the image)"
    default_eps, eps_denominator, eps_suffix = 0.02, 100, "%"
    eps_limit, eps_limit_reason = 1.0, "lets a patch cover the whole image, since eps is a fraction of the area"
    is_convex = False
    # Smaller changes are fp32 rounding.
    _MIN_CHANGE = 1e-6
    # A position is drawn with a probability that is proportional to this power of its first-order gain. Always
    # taking the largest would teach a model to put its gradient where a patch is harmless.
    _POSITION_EXPONENT = 16

    @staticmethod
    def compute_side[T: (float, Tensor)](eps: T, size: tuple[int, ...]) -> T:
        """Return the side in pixels of the largest square within the fraction `eps` of an image of `size`."""
        side: T = (eps * (size[-2] * size[-1] * (1 + 1e-6))) ** 0.5 // 1
        return side

    def compute_norms(self, perturbations: Tensor) -> Tensor:
        is_changed = ~(perturbations.abs().amax(dim=1) <= self._MIN_CHANGE)
        lines = is_changed.any(dim=2), is_changed.any(dim=1)
        height, width = (((each.cumsum(1) > 0) & (each.flip(1).cumsum(1) > 0).flip(1)).sum(1) for each in lines)
        return torch.maximum(height, width).square() / is_changed.shape[1:].numel()

    def compute_diameter(self, value_count: int) -> float:
        return 1.0

    def project(self, perturbations: Tensor, clean: Tensor, eps: float | Tensor) -> Tensor:
        return perturbations * self._select_squares(perturbations.abs(), eps)

    def compute_step(
        self, gradient: Tensor, current: Tensor, clean: Tensor, eps: float | Tensor, size: float
    ) -> Tensor:
        # An image that has a patch keeps its position. Any other gets one, with saturated content.
        distances = self.compute_norms(perturbations := current - clean)
        has_patch = ((distances > 0) & (distances <= eps * (1 + 1e-5))).view(-1, 1, 1, 1)
        old_squares = self._select_squares(perturbations.abs(), eps)
        new_squares = self._select_squares(gradient.abs() * _compute_limits(gradient, clean), eps, is_random=True)
        return gradient.sign() * torch.where(has_patch, old_squares * (size / 2), new_squares)

    def maximize_linear(self, gradient: Tensor, clean: Tensor, eps: float) -> Tensor:
        mask = self._select_squares(gradient.abs() * _compute_limits(gradient, clean), eps)
        return (clean + gradient.sign() * mask).clamp(0.0, 1.0)

    def sample_start(self, clean: Tensor, eps: float | Tensor) -> Tensor:
        return _add_small_noise(clean)

    def enlarge_for_training[T: (float, Tensor)](self, eps: T) -> T:
        # A gradient finds a far worse position than a search does. Three times the area, if it is small, makes up for
        # that at no cost.
        return 3 * eps / (1 + 2 * eps)

    def describe_extent(self, eps: float, size: tuple[int, ...]) -> str:
        return "{} x {} px".format(*(min(int(self.compute_side(eps, size)), length) for length in size))

    def _select_squares(self, scores: Tensor, eps: float | Tensor, *, is_random: bool = False) -> Tensor:
        """Return the mask, of shape `(batch, 1, height, width)`, of the square with the largest sum of `scores`."""
        side, bands = self.compute_side(eps, scores.shape), []  # type: ignore[type-var]
        # Row i of a band marks the pixels of the square that starts at i. Pooling would need the side on the host.
        for length in scores.shape[-2:]:
            indices = torch.arange(length, device=scores.device)
            starts = indices[:, None]
            bands.append((indices >= starts) & (indices < starts + side) & ((starts + side <= length) | (starts == 0)))
        sums = (bands[0].to(scores) @ scores.sum(dim=1) @ bands[1].to(scores).T).flatten(1)
        if is_random:
            sums = sums / torch.empty_like(sums).exponential_().pow_(1 / self._POSITION_EXPONENT)
        best, width = sums.argmax(dim=1), scores.shape[-1]
        return bands[0][best // width][:, None, :, None] & bands[1][best % width][:, None, None, :]


NORMS = MappingProxyType({"linf": LinfNorm(), "l2": L2Norm(), "l1": L1Norm(), "patch": PatchNorm()})
