"""A pretraining checkpoint has no peft config, and may adapt other modules than a new run would."""

import pytest
import torch
from peft import get_peft_model

from hf_roli import BiasOnlyConfig, PretextTrainer, PretrainingArguments, ZeroLoRAConfig, prepare_model
from hf_roli.modeling.heads import list_head_names
from tests.trainer.pretext.test_pretraining import make_gradient_images

SETTINGS = {"task": "rotation", "max_steps": 2, "save_steps": 1, "save_total_limit": None, "attack_steps": 1}
SETTINGS |= {"per_device_train_batch_size": 4, "bf16": False, "disable_tqdm": True, "use_cpu": True}


@pytest.mark.parametrize(
    ("family", "method", "config"), [("resnet", "lora", ZeroLoRAConfig.all_layers), ("vit", "bias", BiasOnlyConfig)]
)
def test_resumed_pretraining_keeps_the_modules_of_its_checkpoint(backbone, tmp_path, family, method, config):
    args = PretrainingArguments(str(tmp_path / "first"), **SETTINGS)
    base, processor = prepare_model(backbone(family), None, "full", args)
    first = PretextTrainer(get_peft_model(base, config()), args, make_gradient_images(8), processing_class=processor)
    with pytest.MonkeyPatch.context() as patch:
        # Earlier releases left the task's head to AdamW.
        patch.setattr(
            "hf_roli.trainer.base.list_head_names", lambda model: list_head_names(model) | {"tasks.0.head.weight"}
        )
        first.train()
    assert (
        prepare_model(backbone(family), None, method, args)[0].state_dict().keys() != first.backbone.state_dict().keys()
    )

    checkpoint = str(tmp_path / "first/checkpoint-1")
    args = PretrainingArguments(str(tmp_path / "second"), resume_from_checkpoint=checkpoint, **SETTINGS)
    model, processor = prepare_model(backbone(family), None, method, args)
    resumed = PretextTrainer(model, args, make_gradient_images(8), processing_class=processor)
    resumed.train(checkpoint)
    torch.testing.assert_close(resumed.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)
