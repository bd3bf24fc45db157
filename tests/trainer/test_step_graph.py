"""The CUDA graphs of a training step, on a CPU. An emulator repeats the captured operations, and no Python code."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_roli.trainer import base
from hf_roli.trainer.optim.muon import Muon
from tests import tiny


def list_tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


class RecordedGraph(TorchDispatchMode):
    """As in CUDA, the operations keep their memory and their scalar arguments."""

    def __init__(self):
        super().__init__()
        self.operations, self.replay_count = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.operations.append((func, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))))
        return result

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        # Unlike a real capture, the recording has executed the operations once.
        for func, args, kwargs, result in self.operations if self.replay_count > 1 else ():
            outputs = list_tensors(func(*args, **(kwargs or {})))
            for recorded, output in zip(list_tensors(result), outputs, strict=True):
                if recorded.data_ptr() != output.data_ptr():
                    recorded.copy_(output)


@pytest.fixture
def graphs(monkeypatch):
    @contextmanager
    def capture(graph, *_, **__):
        created.append(graph)
        with graph:
            yield

    created = []
    for name in ("Stream", "graph_pool_handle", "synchronize", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name, replacement in {"CUDAGraph": RecordedGraph, "graph": capture, "stream": nullcontext}.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr("gc.collect", lambda: None)
    # Without the random start, an attack does not depend on how the generator is forked.
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda tensor, *_, **__: tensor.zero_())
    return created


def assert_equals_eager_run(directory, tmp_path, monkeypatch, **settings):
    settings = {"augment": "none", "max_steps": 7, "eps": 0.1, "train": tiny.make_color_dataset(16)} | settings
    eager, graphed = (tiny.make_trainer(directory, tmp_path / name, **settings) for name in "ab")
    torch.manual_seed(0)
    eager.train()
    with monkeypatch.context() as patch:
        patch.setattr(graphed, "config", replace(graphed.config, device=torch.device("cuda")))
        step_graph = graphed._create_step_graph()
    monkeypatch.setattr(graphed, "_create_step_graph", lambda: step_graph)
    monkeypatch.setattr(base, "Muon", lambda *args, **adamw: Muon(*args[:4], use_cuda_graph=True, **adamw))
    torch.manual_seed(0)
    graphed.train()
    torch.testing.assert_close(graphed.model.state_dict(), eager.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("vit", {"trainer": {"unlabelled_dataset": tiny.make_color_dataset(6, seed=5)}, "cutmix_probability": 0.5}),
        ("resnet", {"gradient_accumulation_steps": 2, "objective": "trades"}),
    ],
)
def test_replayed_steps_follow_the_batch_eps_rate_and_weights(
    backbone, tmp_path, monkeypatch, graphs, family, settings
):
    assert_equals_eager_run(backbone(family), tmp_path, monkeypatch, **settings)
    assert len(graphs) == 2 and all(graph.replay_count >= 5 for graph in graphs)


def test_failed_capture_falls_back_to_the_same_weights(backbone, tmp_path, monkeypatch, graphs, log):
    monkeypatch.setattr(torch.cuda, "graph", Mock(side_effect=RuntimeError("no device")))
    assert_equals_eager_run(backbone(), tmp_path, monkeypatch, max_steps=4)
    assert log.text.count("steps run without CUDA graphs: no device") == 2


def test_muon_captures_again_when_its_state_is_cleared(graphs):
    def train(use_cuda_graph):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 6)
        optimizer = Muon(model, (), ["weight"], 0.1, use_cuda_graph, lr=0.1)
        for step in range(10):
            model(torch.randn(3, 4)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 4:
                optimizer.state.clear()
        return model.weight

    assert torch.equal(train(True), train(False)) and len(graphs) == 2
