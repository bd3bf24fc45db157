"""The classifier interface, model families, and the loading, resizing and conversion of backbones.

These modules import peft only inside functions: importing it loads `hf_roli.tuners`, which imports them.
"""
