"""Callbacks that the trainers add for the duration of `train()`."""
