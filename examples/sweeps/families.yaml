# LoRA on other non-robust backbones: the default recipe, and the paper's with about the same training time.
flags:
  dataset: cifar10
  max_train_samples: 1024
  num_train_epochs: 3
  image_size: 64
  eval_strategy: "no"
  max_eval_samples: 200
  level: pgd
  torch_compile: false
compare:
  run:
    resnet18-auto: {model: &resnet timm/resnet18.a1_in1k, max_train_samples: 2048}
    resnet18-paper: {model: *resnet, max_train_samples: 2048, recipe: paper, max_steps: 38}
    swin-t-auto: {model: &swin microsoft/swin-tiny-patch4-window7-224}
    swin-t-paper: {model: *swin, recipe: paper, max_steps: 20}
    dinov2-s-auto: {model: &dino facebook/dinov2-small, image_size: 42}
    dinov2-s-paper: {model: *dino, image_size: 42, recipe: paper, max_steps: 20}
