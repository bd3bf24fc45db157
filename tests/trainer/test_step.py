"""A training step consists of device operations only."""

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import tiny

aten = torch.ops.aten
SYNCHRONIZING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}


class TransferCounter(TorchDispatchMode):
    """Treats what is computed from `tensors` as device data, and a tensor made from a Python list as host data."""

    def __init__(self, tensors):
        super().__init__()
        self.kept, self.transfers = list(tensors), []
        self.on_device, self.on_host = {id(tensor) for tensor in self.kept}, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.kept += outputs
        if any(id(each) in self.on_device for each in inputs):
            has_mask = func.overloadpacket is aten.index and any(each.dtype == torch.bool for each in inputs[1:])
            if func.overloadpacket in SYNCHRONIZING or has_mask or any(id(each) in self.on_host for each in inputs):
                self.transfers.append(str(func))
            self.on_device.update(map(id, outputs))
        elif func.overloadpacket is aten.lift_fresh or any(id(each) in self.on_host for each in inputs):
            self.on_host.update(id(each) for each in outputs if each.ndim)
        return result


def count_transfers(trainer, fault=None):
    """Over the third step, from the end of the second's data loading to the last callback."""

    class Record(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 2:
                counters.append(TransferCounter(model.parameters()).__enter__())
                fault and fault(next(model.parameters()))

    def stop_recording(*_, **__):
        if trainer.state.global_step == 3:
            counters[0].__exit__(None, None, None)
            raise InterruptedError

    counters = []
    trainer.add_callback(Record)
    trainer._maybe_log_save_evaluate = stop_recording
    with pytest.raises(InterruptedError):
        trainer.train()
    assert len(counters[0].on_device) > 200
    return counters[0].transfers


LONG = {"train": tiny.make_color_dataset(48), "max_steps": 60, "average_weights": True, "bf16": None}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("vit", {"trainer": {"unlabelled_dataset": tiny.make_color_dataset(6, seed=5)}, "cutmix_probability": 0.5}),
        ("timm_swin", {"objective": "trades", "norm": "l2"}),
        ("resnet", {"objective": "mart", "awp_gamma": 0.005}),
        ("timm_vit", {"recipe": "paper", "attack_steps": 1}),
        # The recorded step takes the second norm.
        ("vit", {"norm": "linf+l1"}),
        ("vit", {"norm": "patch", "eps": 0.1}),
    ],
)
def test_step_has_no_host_synchronization_or_host_to_device_copy(backbone, tmp_path, family, settings):
    assert count_transfers(tiny.make_trainer(backbone(family), tmp_path, **LONG | settings)) == []


def test_the_counter_detects_both_kinds_of_transfer(backbone, tmp_path):
    def transfer(weight):
        (weight.sum() * torch.tensor([1.0, 2.0])).sum().item()

    transfers = count_transfers(tiny.make_trainer(backbone(), tmp_path, **LONG), transfer)
    assert transfers == ["aten.mul.Tensor", "aten._local_scalar_dense.default"]


def test_training_images_stay_uint8_in_the_loader(backbone, tmp_path):
    batch = next(iter(tiny.make_trainer(backbone(), tmp_path).get_train_dataloader()))
    assert batch["images"].dtype == torch.uint8 and batch["indices"].shape == (8,)
