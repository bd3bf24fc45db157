# The four head initializations on a robust backbone, with three seeds.
# robust-backbone is a directory that you provide.
# Few images and many epochs allow overfitting.
flags:
  model: robust-backbone
  dataset: cifar10
  max_train_samples: 720
  num_train_epochs: 10
  # RoLI skips the eps warmup on a robust backbone, so the other initializations do too.
  eps_ramp: 0
  max_validation_samples: 100
  max_eval_samples: 1000
  level: pgd
compare:
  head_init: [ranli, stdli, regli, roli]
  seed: [1, 2, 3]
