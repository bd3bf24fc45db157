"""The fine-tuning methods. Importing this package registers them with peft."""

from hf_roli.tuners import adapter, bias, vpt, weight_lora  # noqa: F401
from hf_roli.tuners.base import Tuner, TunerConfig, TunerLayer
from hf_roli.tuners.registry import register

__all__ = ["Tuner", "TunerConfig", "TunerLayer", "register"]
