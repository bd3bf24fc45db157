"""Threat models, the classification task, and the attacks that training and evaluation run."""
