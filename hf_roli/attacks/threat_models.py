"""The threat model: a norm, its eps and the `[0, 1]` pixel range; or the union of several of those."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from hf_roli.attacks.norms import NORMS, Norm, PatchNorm
from hf_roli.utils.errors import RoliError, check_choice

type NormInput = str | Sequence[str]
type EpsInput = float | str | Sequence[float | str] | None


@dataclass(frozen=True)
class ThreatModel:
    """The perturbations that an attacker may apply to an image of `[0, 1]` pixels.

    The methods take batches of shape `(batch, channels, height, width)`.

    Args:
        norm: `linf`, `l2`, `l1` or `patch`.
        eps: The largest norm of a perturbation, or the largest fraction of the area that a square patch covers.
    """

    norm: str = "linf"
    eps: float = NORMS["linf"].default_eps

    def __post_init__(self) -> None:
        check_choice("norm", self.norm, NORMS)
        if not (math.isfinite(self.eps) and self.eps >= 0):
            raise RoliError(f"eps must be a finite number, zero or more; got {self.eps}.")
        if self.eps >= (geometry := self.geometry).eps_limit:
            raise RoliError(
                f"eps={self.eps:g} {geometry.eps_limit_reason}. Did you mean {self.eps:g}/{geometry.eps_denominator}?"
            )

    @staticmethod
    def parse(norm: NormInput, eps: EpsInput) -> "Threat":
        """Build a threat model from user input or from its stored form.

        Args:
            norm: A name, or several: as a list, or joined with `+` or commas.
            eps: For each norm, a number or a string such as `"8/255"`. `None` gives the norms' defaults.

        Returns:
            The validated threat model: a `ThreatUnion` if there are several norms.
        """
        names = split_norms(norm)
        if eps is None:
            values = [NORMS[name].default_eps for name in names]
        elif len(values := [_parse_eps(each) for each in _split_values(eps, r"\s*,\s*")]) != len(names):
            raise RoliError(
                f"Each norm takes one eps; got norm={norm!r} and eps={eps!r}. "
                "For several norms, pass for example --norm linf l2 --eps 8/255 0.5."
            )
        members = sorted(map(ThreatModel, names, values), key=lambda member: list(NORMS).index(member.norm))
        if len(members) == 1:
            return members[0]
        if not all(values):
            raise RoliError(f"With several norms, each eps must be more than zero; got eps={eps!r}. Omit that norm.")
        return ThreatUnion("+".join(each.norm for each in members), tuple(each.eps for each in members))

    @property
    def members(self) -> tuple["ThreatModel", ...]:
        """The threat models of one norm that this one consists of: itself."""
        return (self,)

    @property
    def geometry(self) -> Norm:
        """The norm-specific operations and constants."""
        return NORMS[self.norm]

    @property
    def seed_key(self) -> str:
        """The string that is hashed into attack seeds. Changing it changes results."""
        return f"ThreatModel(norm={self.norm!r}, eps={self.eps!r})"

    def __str__(self) -> str:
        return self.describe()

    def describe(self, size: Sequence[int] | None = None) -> str:
        """Return the display name, with a patch's size in pixels if the images' `size` (height, width) is given."""
        geometry = self.geometry
        name = f"{geometry.label} {self.eps * geometry.eps_denominator:.4g}{geometry.eps_suffix}"
        extent = geometry.describe_extent(self.eps, tuple(size)) if size else ""
        return f"{name} ({extent})" if extent else name

    def check_image_size(self, size: Sequence[int]) -> None:
        """Raise `RoliError` if a positive eps allows no change to an image of `size` (height, width)."""
        if isinstance(self.geometry, PatchNorm) and self.eps and not self.geometry.compute_side(self.eps, tuple(size)):
            raise RoliError(
                f"eps={self.eps:g} is a patch of less than one pixel on images of {size[0]} x {size[1]} px. "
                f"Pass an eps of at least 1/{size[0] * size[1]}."
            )

    def scale_eps(self, factor: float) -> Self:
        """Return a copy whose eps is multiplied by `factor`."""
        return replace(self, eps=self.eps * factor)

    def compute_distance(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        """Return the norm of `adversarial - clean`, with shape `(batch,)`."""
        return self.geometry.compute_norms(adversarial - clean)

    def contains(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        """Test whether images are in the pixel range and within eps, up to fp32 rounding.

        Args:
            adversarial: The perturbed images.
            clean: The original images.

        Returns:
            A boolean mask of shape `(batch,)`. An image with NaN is not contained.
        """
        in_range = (adversarial == self.clip(adversarial)).flatten(1).all(dim=1)
        return in_range & (self.compute_distance(adversarial, clean) <= self.eps * (1 + 1e-5) + 1e-7)

    def clip(self, images: Tensor) -> Tensor:
        """Return `images` clamped to the pixel range."""
        return images.clamp(0.0, 1.0)

    def project(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        """Project images onto the eps ball, then clamp them to the pixel range.

        Args:
            adversarial: The perturbed images.
            clean: The centers of the balls.

        Returns:
            The projected images.
        """
        return self.clip(clean + self.geometry.project(adversarial - clean, clean, self.eps))

    def ascend(self, adversarial: Tensor, clean: Tensor, gradient: Tensor, step_size: float) -> Tensor:
        """Take one step of projected gradient ascent.

        Args:
            adversarial: The current images.
            clean: The original images.
            gradient: The gradient at `adversarial`.
            step_size: Relative to eps. See `Norm.compute_step`.

        Returns:
            The next images.
        """
        step = self.geometry.compute_step(gradient, adversarial, clean, self.eps, step_size)
        return self.project(adversarial + step, clean)

    def sanitize(self, candidates: Tensor, clean: Tensor) -> Tensor:
        """Convert an attack's untrusted output to valid fp32 images.

        Args:
            candidates: The attack's output.
            clean: The original images.

        Returns:
            The projected candidates. The clean image replaces any that is still invalid, such as one with NaN.
        """
        candidates = self.project(candidates.detach().float(), clean)
        # On a flat image, fp32 rounding errors add up, and can carry a projected image just past eps.
        for fallback in (torch.lerp(candidates, clean, 1e-3), clean):
            candidates = torch.where(self.contains(candidates, clean).view(-1, 1, 1, 1), candidates, fallback)
        return candidates


@dataclass(frozen=True)
class ThreatUnion:
    """Several threat models, of which the attacker chooses one per image. `ThreatModel.parse` builds it.

    Attributes:
        norm: The members' norms, joined with `+`.
        eps: The eps of each member.
    """

    norm: str
    eps: tuple[float, ...]

    @property
    def members(self) -> tuple[ThreatModel, ...]:
        """The threat model of each norm."""
        return tuple(map(ThreatModel, self.norm.split("+"), self.eps))

    @property
    def seed_key(self) -> str:
        """The string that identifies the threat model in digests."""
        return "+".join(member.seed_key for member in self.members)

    def __str__(self) -> str:
        return self.describe()

    def describe(self, size: Sequence[int] | None = None) -> str:
        """Return the display name. See `ThreatModel.describe`."""
        *others, last = (member.describe(size) for member in self.members)
        return f"the union of {', '.join(others)} and {last}"

    def scale_eps(self, factor: float) -> Self:
        """Return a copy in which each eps is multiplied by `factor`."""
        return replace(self, eps=tuple(eps * factor for eps in self.eps))

    def check_image_size(self, size: Sequence[int]) -> None:
        """Raise `RoliError` if a member allows no change to an image of `size` (height, width)."""
        for member in self.members:
            member.check_image_size(size)

    def contains(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        """Return a mask of the `adversarial` images that any member contains. See `ThreatModel.contains`."""
        return torch.stack([member.contains(adversarial, clean) for member in self.members]).any(dim=0)

    def sanitize(self, candidates: Tensor, clean: Tensor) -> Tensor:
        """Return, for each of `candidates`, the nearest of the members' results of `ThreatModel.sanitize`."""
        options = torch.stack([member.sanitize(candidates, clean) for member in self.members])
        nearest = (options - candidates.detach()).flatten(2).norm(dim=2).argmin(dim=0)
        return options[nearest, torch.arange(len(clean), device=clean.device)]


type Threat = ThreatModel | ThreatUnion


def _split_values(values: NormInput | EpsInput, separator: str) -> list[str]:
    items = values if isinstance(values, list | tuple) else [values]
    return [part for item in items for part in re.split(separator, str(item).strip())]


def split_norms(norm: NormInput) -> list[str]:
    """Return the validated names in `norm`, in the order given. See `ThreatModel.parse`."""
    names = _split_values(norm, r"\s*[+,]\s*")
    for name in names:
        check_choice("norm", name, NORMS)
    if not names or len(set(names)) < len(names):
        raise RoliError(f"norm must name one or more different norms; got {norm!r}.")
    return names


def complete_threat_model(norm: NormInput | None, eps: EpsInput, trained: Collection[Threat]) -> Threat:
    """Complete a user's threat model from training settings.

    Args:
        norm: The user's norms, or `None`.
        eps: The user's eps values, or `None`.
        trained: The threat models that the models were trained against.

    Returns:
        The threat model. A value that is neither given nor recorded is the default.
    """
    norms = {"+".join(split_norms(norm))} if norm else {threat.norm for threat in trained} or {ThreatModel.norm}
    members = {member for threat in trained for member in threat.members}
    names = split_norms(min(norms))
    recorded = [{each.eps for each in members if each.norm == name} or {NORMS[name].default_eps} for name in names]
    if len(norms) > 1 or (eps is None and any(len(values) > 1 for values in recorded)):
        raise RoliError("The models were trained against different threat models. Select one with --norm and --eps.")
    return ThreatModel.parse(norms.pop(), [min(values) for values in recorded] if eps is None else eps)


def _parse_eps(text: str) -> float:
    numerator, slash, denominator = (f"{text[:-1]}/100" if text.endswith("%") else text).partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise RoliError(f"eps must be a number or a fraction such as 8/255; got {text!r}.") from None
