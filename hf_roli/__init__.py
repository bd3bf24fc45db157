"""Adversarial training and robustness evaluation for Hugging Face image classifiers.

`__init__.pyi` lists the exports. They are imported on first use, so that `--help` does not wait for torch.
"""

from importlib import import_module

import lazy_loader
import wrapt

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Register our adapter types and architectures as soon as each library is imported, or now if it already is.
wrapt.register_post_import_hook(lambda _: import_module("hf_roli.tuners"), "peft")
wrapt.register_post_import_hook(lambda _: import_module("hf_roli.modeling.small_resnets"), "timm")
