# Clean against adversarial fine-tuning of a robust backbone. robust-backbone is a directory that you provide.
flags:
  model: robust-backbone
  dataset: cifar10
  max_train_samples: 10000
  num_train_epochs: 3
  max_validation_samples: 128
  max_eval_samples: 1000
  level: pgd
compare:
  method: [lora, full, linear]
  training:
    clean: {objective: clean, head_init: stdli, metric_for_best_model: clean_accuracy}
    adversarial: {objective: madry}
