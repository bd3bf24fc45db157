"""Robust accuracy: the worst case per image, verified by the fp32 model."""
