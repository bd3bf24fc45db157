"""The pretext tasks. A new one is a module and a row in `TASKS`."""

from hf_roli.trainer.pretext.tasks.base import PretextTask
from hf_roli.trainer.pretext.tasks.embedding import Embedding
from hf_roli.trainer.pretext.tasks.jigsaw import Jigsaw
from hf_roli.trainer.pretext.tasks.rotation import Rotation
from hf_roli.trainer.pretext.tasks.selfie import Selfie

__all__ = ["TASKS", "Embedding", "PretextTask"]

TASKS: dict[str, tuple[type[PretextTask], ...]] = {
    "rotation": (Rotation,),
    "jigsaw": (Jigsaw,),
    "selfie": (Selfie,),
    "ensemble": (Rotation, Jigsaw, Selfie),
    "embedding": (Embedding,),
}
