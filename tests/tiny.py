"""Tiny models of every family, tiny data, and a trainer for both."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from datasets import ClassLabel, Dataset, Features, Image

from hf_roli import AdversarialTrainer, AdversarialTrainingArguments, RoLICallback, prepare_model

ROOT = Path(__file__).parent.parent
LABELS = ["blue", "green", "red"]
SIZE = 32

_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": SIZE, "patch_size": 8}
_MLP = {**_VIT, "intermediate_size": 32}
_SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}


def _make_timm_config(architecture, **model_args):
    statistics = {"input_size": [3, SIZE, SIZE], "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3], "crop_pct": 1.0}
    return hf.TimmWrapperConfig(
        architecture=architecture, model_args=model_args, pretrained_cfg=statistics, num_labels=5
    )


CONFIGS = {
    "vit": lambda: hf.ViTConfig(**_MLP),
    "deit": lambda: hf.DeiTConfig(**_MLP, architectures=["DeiTForImageClassification"]),
    "deit_distilled": lambda: hf.DeiTConfig(**_MLP, architectures=["DeiTForImageClassificationWithTeacher"]),
    "swin": lambda: hf.SwinConfig(image_size=SIZE, drop_path_rate=0.0, **_SWIN),
    "clip": lambda: hf.CLIPConfig(vision_config=_MLP),
    "dinov2": lambda: hf.Dinov2Config(**_VIT),
    "resnet": lambda: hf.ResNetConfig(embedding_size=8, hidden_sizes=[32, 48], depths=[1, 1]),
    "convnext": lambda: hf.ConvNextConfig(
        num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=1.0
    ),
    "timm_vit": lambda: _make_timm_config(
        "vit_tiny_patch16_224", img_size=SIZE, patch_size=8, embed_dim=16, depth=2, num_heads=2
    ),
    "timm_swin": lambda: _make_timm_config("swin_tiny_patch4_window7_224", img_size=SIZE, drop_path_rate=0.0, **_SWIN),
    "timm_resnet": lambda: _make_timm_config(
        "resnet18", layers=[1, 1, 1, 1], channels=[8, 8, 16, 16], zero_init_last=False
    ),
    "timm_convnext": lambda: _make_timm_config(
        "convnext_atto", depths=[1, 1, 1, 1], dims=[8, 8, 16, 16], ls_init_value=1.0, output_stride=8
    ),
}

PEFT_CONFIGS = {
    "dora": lambda: peft.LoraConfig(r=4, use_dora=True),
    "ia3": peft.IA3Config,
    "oft": lambda: peft.OFTConfig(oft_block_size=4),
    "vera": lambda: peft.VeraConfig(r=4),
    "lokr": lambda: peft.LoKrConfig(r=2),
}
# One family with linear layers and one with convolutions, which VeRA cannot adapt.
PEFT_CASES = [("vit", name) for name in PEFT_CONFIGS] + [("resnet", name) for name in PEFT_CONFIGS if name != "vera"]


def is_unsupported(family, method):
    return ("resnet" in family and method in ("adapter", "vpt")) or ("convnext" in family and method == "vpt")


def save_backbone(config, directory):
    torch.manual_seed(0)
    model = hf.AutoModelForImageClassification.from_config(config)
    with torch.no_grad():
        # Initial biases and tokens are zero and initial weights near zero, which would hide bugs that affect them.
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(directory)
    if config.model_type != "timm_wrapper":
        size = {"height": SIZE, "width": SIZE}
        hf.ViTImageProcessor(size=size, image_mean=[0.5, 0.4, 0.3], image_std=[0.2, 0.25, 0.3]).save_pretrained(
            directory
        )


def make_color_dataset(count=24, size=16, seed=0):
    """Random images in which the channel named by the label is brighter."""
    labels = np.arange(count) % 3
    images = np.random.default_rng(seed).integers(0, 140, (count, size, size, 3), dtype=np.uint8)
    images[np.arange(count), :, :, 2 - labels] += 110
    features = Features(image=Image(), label=ClassLabel(names=LABELS))
    return Dataset.from_dict({"image": list(images), "label": labels}, features)


def write_image_directory(directory, dataset):
    for index, row in enumerate(dataset):
        path = directory / dataset.features["label"].names[row["label"]] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        row["image"].save(path)
    return directory


def make_trainer(
    backbone,
    directory,
    method="lora",
    head_init=None,
    *,
    train=None,
    validation=None,
    trainer=None,
    trainer_class=AdversarialTrainer,
    **settings,
):
    defaults = {"max_steps": 3, "per_device_train_batch_size": 8, "bf16": False, "disable_tqdm": True, "use_cpu": True}
    args = AdversarialTrainingArguments(output_dir=str(directory), **defaults | settings)
    model, processor = prepare_model(
        backbone, LABELS, PEFT_CONFIGS[method]() if method in PEFT_CONFIGS else method, args
    )
    callbacks = [RoLICallback(head_init)] if head_init else []
    train = make_color_dataset() if train is None else train
    options = {"processing_class": processor, "callbacks": callbacks, **(trainer or {})}
    return trainer_class(model, args, train_dataset=train, eval_dataset=validation, **options)


def make_pixels(count=4, size=SIZE):
    return torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(1))


def clone_state_dict(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


DISTRIBUTED_ENVIRONMENT = {"ACCELERATE_USE_CPU": "True", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_in_two_processes(function):
    """Forking saves the time of importing the libraries in the launcher and in each process."""

    def run_as_rank(rank, port):
        os.environ.update(DISTRIBUTED_ENVIRONMENT, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        AcceleratorState._reset_state(reset_partial_state=True)
        function()

    torch.multiprocessing.start_processes(run_as_rank, (find_free_port(),), nprocs=2, start_method="fork")


def run_python(*arguments, processes=1, **options):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])}
    launcher = []
    if processes > 1:
        environment |= DISTRIBUTED_ENVIRONMENT
        launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", f"--num_processes={processes}"]
        launcher += ["--main_process_ip=127.0.0.1", f"--main_process_port={find_free_port()}"]
    command = [sys.executable, *launcher, *map(str, arguments)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400, **options)
    assert process.returncode == 0, process.stderr[-6000:]
    return process
