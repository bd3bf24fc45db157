"""The user's own torchattacks attacks, as further stages of the cascade."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn
from torchattacks.attack import Attack

from hf_roli.attacks.gradient import AttackFactory, run_attack
from hf_roli.evaluation.attacks import AttackBatch, AttackRun, AttackStage
from hf_roli.utils.errors import RoliError, format_first_line
from hf_roli.utils.modes import freeze_model

type CustomAttack = Attack | AttackFactory

_EXAMPLE = "such as attacks=[lambda model: torchattacks.MIFGSM(model, eps=8 / 255)]"


def check_custom_attacks(attacks: Sequence[CustomAttack]) -> None:
    """Raise `RoliError` unless `attacks` is a list of attacks or functions."""
    if not isinstance(attacks, list | tuple) or not all(map(callable, attacks)):
        raise RoliError(f"attacks must be a list of torchattacks attacks or functions, {_EXAMPLE}; got {attacks!r}.")


def build_custom_stages(attacks: Sequence[CustomAttack], model: nn.Module, image: Tensor) -> list[AttackStage]:
    """Validate the user's attacks, and build a stage for each.

    Args:
        attacks: Attacks, or functions from `model` to an attack.
        model: The fp32 model, from `[0, 1]` pixels to logits.
        image: Shape `(1, channels, height, width)`.

    Returns:
        Stages with unique names.
    """
    factories = [partial(_get_attack, attack) for attack in attacks]
    built = [_build_checked_attack(number, each, model, image) for number, each in enumerate(factories)]
    names, stages = [type(attack).__name__ for attack in built], []
    for number, (name, factory, attack) in enumerate(zip(names, factories, built, strict=True), start=1):
        name = f"custom {name}" + (f" {number}" if names.count(name) > 1 else "")
        # The seed is part of the journal's keys, so a resumed evaluation does not reuse another attack's results.
        options = {key: value for key, value in vars(attack).items() if isinstance(value, int | float | str)}
        run = AttackRun(partial(_run_custom_attack, name, factory), _get_step_count(attack))
        stages.append(AttackStage(name, (run,), seed_key=f"{name} {options}", use_reference_model=True))
    return stages


def _get_attack(attack: CustomAttack, model: nn.Module) -> Attack:
    return attack if isinstance(attack, Attack) else attack(model)


def _get_step_count(attack: Attack) -> int:
    """Only the progress bar uses it."""
    return steps if isinstance(steps := getattr(attack, "steps", None), int) and steps > 0 else 1


def _build_checked_attack(number: int, factory: AttackFactory, model: nn.Module, image: Tensor) -> Attack:
    try:
        attack = factory(model)
    except TypeError as error:
        raise RoliError(
            f"attacks[{number}] fails on a model ({format_first_line(error)}). Pass a function, {_EXAMPLE}."
        ) from error
    if not isinstance(attack, Attack):
        raise RoliError(f"attacks[{number}] returned {type(attack).__name__}, not a torchattacks attack, {_EXAMPLE}.")
    with freeze_model(attack.model):
        logits = attack.model(image.to(attack.device))
    if not isinstance(logits, Tensor):
        raise RoliError(
            f"The model of attacks[{number}] returns {type(logits).__name__}, but must map [0, 1] pixels to logits. "
            f"Pass a function, which is given such a model, {_EXAMPLE}."
        )
    return attack


def _run_custom_attack(
    name: str, factory: AttackFactory, model: nn.Module, batch: AttackBatch, steps: int
) -> list[Tensor]:
    attack = factory(model)
    # The attack may have its own model, and may write to its input.
    output = run_attack(attack.model, lambda _: attack, batch.images.clone(), batch.labels.clone())
    if output.shape != batch.images.shape or not output.is_floating_point():
        raise RoliError(
            f"The {name} attack must return [0, 1] images of shape {tuple(batch.images.shape)}; "
            f"got {output.dtype} of shape {tuple(output.shape)}."
        )
    return [output.to(batch.images.device)]
