"""The loss, the input size and the recipe with which the image tower of CLIP or SigLIP is pretrained."""

from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from hf_roli.data.preprocessing import Size
from hf_roli.modeling.families import get_family, get_patch_size
from hf_roli.trainer.pretext.tasks.embedding import Embedding
from hf_roli.trainer.recipes import RecipeValues

# With more images, a run is long enough to make the tower robust at its own input size.
_MAX_SMALL_DATASET_SIZE = 10_000
_MIN_PATCH_COUNT = 4
_SMALL_BATCH_SIZE = 16


class ZeroShotEmbedding(Embedding):
    """Embedding matching that does not reward shrinking towards the mean embedding.

    While the tower is not yet robust, the squared distance is lowest for outputs near the mean. All of those are
    assigned to the class whose text is nearest to the mean, and no head is fitted afterwards that could undo it.
    """

    def set_targets(self, targets: Tensor) -> None:
        super().set_targets(targets)
        self._mean = targets.mean(dim=0)

    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Split the squared distance into a radial and an angular term, and take the latter at the target's radius."""
        mean = self._mean.to(labels.device)
        outputs, targets = logits - mean, labels - mean
        radii, target_radii = outputs.norm(dim=1), targets.norm(dim=1)
        angular = 2 * target_radii.square() * (1 - F.cosine_similarity(outputs, targets))
        losses: Tensor = ((radii - target_radii).square() + angular) / self._total_variance
        return losses


def choose_tower_input_size(model: PreTrainedModel, native_side: int, image_count: int, attack_size: Size) -> int:
    """Choose the image tower's input size. Half as many patches per side make a step about three times as cheap.

    Args:
        model: A zero-shot classifier, or a peft model around one.
        native_side: Its processor's input size.
        image_count: The number of training images.
        attack_size: The size of the images that are attacked.

    Returns:
        The side in pixels. It is below `native_side` only if saving can fold the downsampling into the patch embedding.
    """
    can_fold = get_family(model).has_patch_embedding and attack_size == (native_side, native_side)
    if not can_fold or image_count > _MAX_SMALL_DATASET_SIZE:
        return native_side
    patch_size = get_patch_size(model)
    native_count = native_side // patch_size
    counts = range(max(-(-native_count // 2), _MIN_PATCH_COUNT), native_count)
    return next((count * patch_size for count in counts if native_side % count == 0), native_side)


def get_tower_recipe_values(image_count: int) -> RecipeValues:
    """Get the values that replace those of the auto recipe, for `image_count` training images."""
    values: RecipeValues = {"eps_ramp": 0.3, "augment": "crop_flip"}
    # A short run gains more from many updates than from large batches.
    is_small = image_count <= _MAX_SMALL_DATASET_SIZE
    return values | {"per_device_train_batch_size": _SMALL_BATCH_SIZE} if is_small else values
