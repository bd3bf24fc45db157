"""Zero-shot models and plain torch modules on a GPU."""

import pytest
import torch

from hf_roli import PretextTrainer, PretrainingArguments, load, prepare_model
from hf_roli.acceleration.fallbacks import is_fallback
from tests import tiny
from tests.modeling.test_torch_module import Network, make_arguments, train_and_save
from tests.modeling.test_zero_shot import TEMPLATE, save_zero_shot_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = {"use_cpu": False, "bf16": None, "max_steps": 6}


def assert_reloads(trainer, **options):
    pixels = tiny.make_pixels(size=16)
    actual = load(trainer.args.output_dir, **options)(pixels)
    torch.testing.assert_close(actual, trainer.classifier.eval()(pixels.cuda()).cpu(), atol=0.02, rtol=0)


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_zero_shot_model_is_hardened_and_fine_tuned(tmp_path, model_type):
    source = save_zero_shot_model(model_type, tmp_path / "source")
    args = PretrainingArguments(str(tmp_path / "hardened"), **ON_GPU)
    model, processor = prepare_model(source, None, "lora", args)
    pretrainer = PretextTrainer(model, args, tiny.make_color_dataset(size=40), processing_class=processor)
    pretrainer.train()
    pretrainer.save_model()
    args = make_arguments(tmp_path / "run", **ON_GPU)
    model, _ = prepare_model(tmp_path / "hardened", tiny.LABELS, "lora", args, prompt_template=TEMPLATE)
    assert_reloads(train_and_save(model, args, tiny.make_color_dataset()))


def test_single_logit_module_trains_on_the_surrogate(tmp_path, log):
    module, args = Network(1), make_arguments(tmp_path, **ON_GPU)
    images = [(pixels, index % 2) for index, pixels in enumerate(tiny.make_pixels(16, 16))]
    model, _ = prepare_model(module, ["0", "1"], "lora", args)
    assert_reloads(train_and_save(model, args, images), module=module)
    assert not [record.message for record in log.records if is_fallback(record)]
