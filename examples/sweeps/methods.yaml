# Every method, from a non-robust and from a robust backbone. robust-backbone is a directory that you provide.
flags:
  dataset: cifar10
  image_size: 64
  max_train_samples: 2048
  num_train_epochs: 2
  max_validation_samples: 64
  max_eval_samples: 500
  level: pgd
compare:
  backbone:
    ordinary: {model: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k}
    # The paper's recipe, with about the training time of the default recipe.
    ordinary-paper: {model: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k, recipe: paper, max_steps: 28}
    robust: {model: robust-backbone}
  method: [lora, adapter, bias, vpt, linear, full]
