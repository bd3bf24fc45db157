"""Conversion of published checkpoints to transformers models."""
