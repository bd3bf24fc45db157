# Transferred robustness against transferred accuracy. Each setting is trained with and without an attack.
# robust-backbone is a directory that you provide.
flags:
  model: robust-backbone
  dataset: cifar10
  head_init: ranli
  eps_ramp: 0
  max_train_samples: 4096
  max_steps: 200
  eval_strategy: "no"
  max_eval_samples: 1000
  level: pgd
compare:
  setting:
    linear-3e-4: {method: linear, learning_rate: 3e-4}
    linear-1e-3: {method: linear, learning_rate: 1e-3}
    linear-3e-3: {method: linear, learning_rate: 3e-3}
    linear-2e-2: {method: linear, learning_rate: 2e-2}
    full-1e-4: {method: full, learning_rate: 1e-4}
    full-5e-4: {method: full, learning_rate: 5e-4}
    full-2e-3: {method: full, learning_rate: 2e-3}
  objective: [clean, madry]
