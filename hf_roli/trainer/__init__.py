"""Adversarial training on `transformers.Trainer`.

- `adversarial.py`: `AdversarialTrainer`, whose `compute_loss` is the training step (stage 2).
- `head_init/roli.py`: RoLI and the other head initializations (stage 1).
- `objectives.py`: the losses. A new objective is a function and a table row there.
- `recipes.py`: the defaults, which `config.py` resolves into the frozen `TrainingConfig`.
- `base.py`: the run loop that fine-tuning shares with pretraining (`pretext/`).
- `context.py`: the typed collaborators that the step, stage 1 and `callbacks/` receive.
"""
