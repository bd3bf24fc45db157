"""Training objectives: a loss function and a row in `OBJECTIVES`, which `register_objective` adds from outside."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_roli.attacks.task import compute_kl_divergence, compute_margins
from hf_roli.trainer.data import TrainingBatch
from hf_roli.utils.errors import RoliError, check_choice, format_first_line

ENTRY_POINT_GROUP = "hf_roli.objectives"
# The weight of the entropy term of the consistency loss, as published.
_ENTROPY_WEIGHT = 0.5


@dataclass(frozen=True)
class LossInputs:
    """The arguments of a loss function.

    Attributes:
        adversarial_logits: Shape `(batch, classes)`.
        clean_logits: The same shape. Equal to `adversarial_logits` unless the objective `needs_clean_logits`.
        batch: The labels and soft targets.
        label_smoothing: `label_smoothing_factor`.
        beta: `objective_beta`.
    """

    adversarial_logits: Tensor
    clean_logits: Tensor
    batch: TrainingBatch
    label_smoothing: float
    beta: float

    def compute_cross_entropy(self, logits: Tensor) -> Tensor:
        """Compute the mean cross-entropy of `logits` against the batch's targets."""
        return F.cross_entropy(logits, self.batch.targets, label_smoothing=self.label_smoothing)


def _compute_madry_loss(inputs: LossInputs) -> Tensor:
    """Madry et al., 2018: cross-entropy on the adversarial examples."""
    return inputs.compute_cross_entropy(inputs.adversarial_logits)


def _compute_trades_loss(inputs: LossInputs) -> Tensor:
    """Zhang et al., 2019: clean cross-entropy, plus the KL divergence between clean and adversarial predictions."""
    divergence = compute_kl_divergence(inputs.adversarial_logits, inputs.clean_logits)
    return inputs.compute_cross_entropy(inputs.clean_logits) + inputs.beta * divergence.mean()


def _compute_mart_loss(inputs: LossInputs) -> Tensor:
    """Wang et al., 2020: boosted cross-entropy, plus the KL divergence weighted by the clean error probability."""
    logits, batch, clean_probabilities = inputs.adversarial_logits, inputs.batch, inputs.clean_logits.softmax(dim=1)
    if batch.has_soft_labels:
        # A mixed image has several true classes, so the runner-up is the class that most exceeds its target.
        runner_up = (
            (logits.softmax(dim=1) - batch.targets).masked_fill(batch.targets == 1, -1).argmax(dim=1, keepdim=True)
        )
        error_probability = 1 - torch.minimum(clean_probabilities, batch.targets).sum(dim=1)
    else:
        runner_up = compute_margins(logits, batch.labels)[1][:, None]
        error_probability = 1 - clean_probabilities.gather(1, batch.labels[:, None]).squeeze(1)
    # log(1 - p) of the runner-up class, in a form that stays finite when p rounds to 1.
    log_complement = logits.scatter(1, runner_up, -torch.inf).logsumexp(dim=1) - logits.logsumexp(dim=1)
    regularizer = inputs.beta * error_probability * compute_kl_divergence(logits, inputs.clean_logits)
    return _compute_madry_loss(inputs) + (regularizer - log_complement).mean()


def _compute_consistency_loss(inputs: LossInputs) -> Tensor:
    """Jeong and Shin, 2020: cross-entropy on two noisy copies, their divergence from their mean, and its entropy."""
    copies = inputs.adversarial_logits, inputs.clean_logits
    log_mean = torch.logaddexp(*(logits.log_softmax(dim=1) for logits in copies)).log_softmax(dim=1)
    losses = [
        inputs.compute_cross_entropy(logits) + inputs.beta * compute_kl_divergence(logits, log_mean).mean()
        for logits in copies
    ]
    return (losses[0] + losses[1]) / 2 - _ENTROPY_WEIGHT * (log_mean.exp() * log_mean).sum(dim=1).mean()


@dataclass(frozen=True)
class Objective:
    """A loss and the perturbation that goes with it.

    Attributes:
        compute_loss: Maps `LossInputs` to the batch's mean loss.
        is_adversarial: Whether the batch is attacked.
        needs_clean_logits: Whether the loss uses the unattacked images too, which doubles the training pass.
        maximizes_divergence: Whether the attack moves away from the clean prediction instead of the label.
        adds_noise: Whether every image, attacked or not, gets its own Gaussian noise of `sigma`. The run is then
            validated, tested and served as a smoothed classifier.
        supports_cuda_graph: Whether `compute_loss` consists of tensor operations only, with no host synchronization
            and no Python state, so that a step may be replayed without calling it.
    """

    compute_loss: Callable[[LossInputs], Tensor]
    is_adversarial: bool = True
    needs_clean_logits: bool = False
    maximizes_divergence: bool = False
    adds_noise: bool = False
    supports_cuda_graph: bool = False


_create_builtin = partial(Objective, supports_cuda_graph=True)
OBJECTIVES = {
    "madry": _create_builtin(_compute_madry_loss),
    "clean": _create_builtin(_compute_madry_loss, is_adversarial=False),
    "trades": _create_builtin(_compute_trades_loss, needs_clean_logits=True, maximizes_divergence=True),
    "mart": _create_builtin(_compute_mart_loss, needs_clean_logits=True),
    "smoothing": _create_builtin(
        _compute_consistency_loss, is_adversarial=False, needs_clean_logits=True, adds_noise=True
    ),
}
_BUILTIN_NAMES = frozenset(OBJECTIVES)


def register_objective(name: str, objective: Objective) -> None:
    """Make an objective available as `objective=name` in this process. Registering a name again replaces it.

    Args:
        name: Any name but that of a built-in objective. Runs store it.
        objective: The loss and its perturbation.
    """
    if name in _BUILTIN_NAMES:
        raise RoliError(f"name={name!r} is a built-in objective, which stored runs refer to. Choose another name.")
    if not isinstance(objective, Objective):
        raise RoliError(f"The objective {name!r} is a {type(objective).__name__}. Wrap its loss in hf_roli.Objective.")
    OBJECTIVES[name] = objective


def get_objective(name: str) -> Objective:
    """Get a built-in or registered objective, or load it from an installed package's entry point.

    Args:
        name: The value of `--objective`.

    Returns:
        The objective.
    """
    if name not in OBJECTIVES:
        installed = entry_points(group=ENTRY_POINT_GROUP)
        check_choice("objective", name, [*OBJECTIVES, *sorted(installed.names - OBJECTIVES.keys())])
        try:
            objective = installed[name].load()
        except (ImportError, AttributeError) as error:
            raise RoliError(
                f"objective={name!r} cannot be loaded from {installed[name].value}: {format_first_line(error)}. "
                "Correct the entry point, and install its package again."
            ) from error
        register_objective(name, objective)
    return OBJECTIVES[name]
