"""Optimizers, weight perturbation and the linear head's solver."""
