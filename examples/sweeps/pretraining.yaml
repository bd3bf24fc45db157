# The scenarios of Chen et al. (2020): no pretraining (P1) or adversarial pretraining (P3), then partial (F2) or full
# (F4) adversarial fine-tuning. For P2, add objective: clean to a pretraining; for F1 and F3, to a fine-tuning.
# Run it from the repository's root. The paper's model is random:resnet50_32px.
flags:
  dataset: cifar10
  max_train_samples: 4000
  num_train_epochs: 5
  learning_rate: 2e-3
  max_validation_samples: 128
  max_eval_samples: 1000
  level: pgd
compare:
  pretraining:
    P1: {model: &random "random:examples/sweeps/small-resnet"}
    P3-rotation: {model: {task: rotation, model: *random, num_train_epochs: 2}}
    P3-jigsaw: {model: {task: jigsaw, model: *random, num_train_epochs: 2}}
    P3-selfie: {model: {task: selfie, model: *random, num_train_epochs: 2}}
  fine-tuning:
    F2: {method: partial}
    F4: {method: full}
