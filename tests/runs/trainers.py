"""Trainers and models that the tests of saving share."""

import peft
import torch

from hf_roli import AdversarialTrainer, AdversarialTrainingArguments
from hf_roli.modeling.loading import load_model, load_processor
from tests import tiny


def make_peft_trainer(base, directory, config, model=None):
    model = load_model(base, tiny.LABELS) if model is None else model
    args = AdversarialTrainingArguments(str(directory), max_steps=2, bf16=False, use_cpu=True, disable_tqdm=True)
    model = peft.get_peft_model(model, config) if config else model
    return AdversarialTrainer(
        model, args, train_dataset=tiny.make_color_dataset(6), processing_class=load_processor(base)
    )


@torch.no_grad()
def perturb_trainable_parameters(model):
    for parameter in model.parameters():
        parameter.add_(0.05 * parameter.requires_grad * torch.randn_like(parameter))
