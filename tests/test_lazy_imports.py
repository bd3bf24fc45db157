"""`import hf_roli` registers our types with peft and timm, whichever is imported first."""

import pytest

import hf_roli
from tests import tiny

# Each order runs in a forked process, so that they share the time of importing torch.
SCRIPT = """
import multiprocessing, sys
import accelerate, torchvision, transformers.modeling_utils, transformers.generation.utils

def check_order(imports):
    exec(imports, {})
    import peft, timm
    assert type(peft.PeftConfig.from_pretrained(sys.argv[1])).__name__ == "VPTDeepConfig"
    assert timm.create_model("resnet18_32px").conv1.kernel_size == (3, 3)

assert not {"peft", "timm", "hf_roli"} & sys.modules.keys()
for imports in sys.argv[2:]:
    (process := multiprocessing.get_context("fork").Process(target=check_order, args=[imports])).start()
    process.join()
    assert process.exitcode == 0, imports
"""
IMPORT_ORDERS = [
    "import peft, timm, hf_roli",
    # Here the hooks run while transformers' modules, and then ours, are partially initialized.
    "import hf_roli; from transformers import TimmWrapperForImageClassification",
    "import hf_roli.modeling.small_resnets, hf_roli.modeling.families, hf_roli.tuners.vpt",
    # The hook on peft imports these modules, so none of them may trigger it.
    "import sys, hf_roli.modeling.classifier, hf_roli.modeling.blocks; assert 'peft' not in sys.modules",
]


def test_upstream_libraries_load_our_types_in_any_import_order(tmp_path):
    hf_roli.VPTDeepConfig().save_pretrained(tmp_path)
    tiny.run_python("-c", SCRIPT, tmp_path, *IMPORT_ORDERS)


def test_exports_resolve():
    assert "AdversarialTrainer" in dir(hf_roli)
    assert [getattr(hf_roli, name).__name__ for name in hf_roli.__all__] == hf_roli.__all__
    with pytest.raises(AttributeError):
        _ = hf_roli.Trainer
