"""A PEFT method from outside the package: a learned gain for each channel of every MLP's output.

python examples/new_method.py timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k my_photos/ out

Import this file before loading the adapter.
"""

import sys
from dataclasses import dataclass
from enum import StrEnum

import torch
from peft import get_peft_model
from torch import nn

from hf_roli import AdversarialTrainer, AdversarialTrainingArguments, RoLICallback, load, load_images, prepare_model
from hf_roli.tuners import Tuner, TunerConfig, TunerLayer, register


class MyTypes(StrEnum):
    GAIN = "GAIN"


@dataclass
class GainConfig(TunerConfig):
    def __post_init__(self):
        super().__post_init__()
        self.peft_type = MyTypes.GAIN


class GainLayer(TunerLayer):
    adapter_layer_names = ("gain_offset",)

    def __init__(self, base_layer, parent, family):
        super().__init__(base_layer, parent, family)
        self.gain_offset = nn.ParameterDict()

    def add(self, name, config):
        output_layer = [module for module in self.base_layer.modules() if isinstance(module, nn.Linear)][-1]
        # Zero initialization makes the layer an identity.
        self.gain_offset[name] = nn.Parameter(torch.zeros(output_layer.out_features, device=output_layer.weight.device))

    def forward(self, features):
        return self.base_layer(features) * (1 + sum(self.live()))


class GainTuner(Tuner):
    prefix = "gain_offset"
    tuner_layer_cls = GainLayer

    def default_targets(self, family):
        return rf".*\.{family.mlp}"


register(MyTypes.GAIN, GainConfig, GainTuner)

if __name__ == "__main__":
    name, dataset, output_dir = sys.argv[1:]
    data, args = load_images(dataset), AdversarialTrainingArguments(output_dir, eps=4 / 255)
    backbone, processor = prepare_model(name, data["train"].features["label"].names, "full", args)
    model = get_peft_model(backbone, GainConfig())
    trainer = AdversarialTrainer(model, args, None, data["train"], None, processor, callbacks=[RoLICallback()])
    trainer.train()
    trainer.save_model()
    print(load(output_dir).predict(data["test"][0]["image"]))
