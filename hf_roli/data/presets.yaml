# From Hua et al., Initialization Matters for Adversarial Transfer Learning (CVPR 2024).
# A pair is the best base learning rate and weight decay that their search found. `ranli` is for a random head, and its
# `linear` is also stage 1. `roli` is for a linear-probed head; a method that it lacks keeps its `ranli` pair.
datasets:
  cifar10:
    hub: uoft-cs/cifar10
    epochs: 20
    ranli: {full: [5.0e-4, 1.0e-2], adapter: [5.0e-2, 1.0e-2], lora: [1.0e-2, 1.0e-4], bias: [5.0e-3, 1.0e-3], vpt: [0.5, 1.0e-3], linear: [0.05, 1.0e-2]}
    roli: {full: [1.0e-4, 1.0e-2], adapter: [5.0e-2, 1.0e-2], lora: [1.0e-3, 1.0e-4], bias: [5.0e-3, 1.0e-3]}
  cifar100:
    hub: uoft-cs/cifar100
    epochs: 20
    ranli: {full: [5.0e-4, 1.0e-3], adapter: [5.0e-3, 1.0e-4], lora: [5.0e-2, 0.0], bias: [5.0e-3, 1.0e-3], vpt: [0.5, 1.0e-2], linear: [0.1, 1.0e-3]}
    roli: {full: [1.0e-4, 1.0e-3], adapter: [5.0e-2, 1.0e-4], lora: [1.0e-3, 1.0e-4], bias: [5.0e-3, 1.0e-2]}
  caltech256:
    epochs: 40
    per_class: {train: 57, validation: 3}
    ranli: {full: [5.0e-4, 1.0e-4], adapter: [5.0e-3, 1.0e-4], lora: [1.0e-3, 1.0e-4], bias: [1.0e-3, 1.0e-2], vpt: [0.05, 1.0e-3], linear: [0.5, 1.0e-2]}
    roli: {full: [1.0e-4, 1.0e-4], adapter: [5.0e-4, 0.0], lora: [1.0e-4, 0.0], bias: [1.0e-5, 0.0]}
  cub200:
    epochs: 60
    per_class: {validation: 3}
    ranli: {full: [5.0e-4, 1.0e-3], adapter: [5.0e-2, 1.0e-4], lora: [5.0e-3, 1.0e-4], bias: [5.0e-3, 1.0e-3], vpt: [0.05, 1.0e-3], linear: [1.0, 1.0e-3]}
    roli: {full: [1.0e-4, 1.0e-2], adapter: [5.0e-2, 1.0e-3], lora: [5.0e-3, 1.0e-4], bias: [5.0e-4, 1.0e-4]}
  dogs:
    epochs: 40
    per_class: {validation: 10}
    ranli: {full: [5.0e-4, 1.0e-2], adapter: [5.0e-3, 1.0e-4], lora: [5.0e-3, 1.0e-4], bias: [1.0e-3, 1.0e-4], vpt: [0.05, 1.0e-4], linear: [1.0, 1.0e-2]}
    roli: {full: [5.0e-5, 1.0e-3], adapter: [1.0e-4, 1.0e-4], lora: [1.0e-3, 1.0e-2], bias: [5.0e-5, 1.0e-4]}
  restricted_imagenet: {}

# The paper's search grid. With a linear-probed head, it also includes learning rates ten times lower.
grid:
  weight_decay: [1.0e-2, 1.0e-3, 1.0e-4, 0.0]
  base_rate:
    full: [5.0e-3, 1.0e-3, 5.0e-4, 1.0e-4]
    bias: [5.0e-3, 1.0e-3, 5.0e-4, 1.0e-4]
    linear: [1.0, 0.5, 0.1, 0.05]
    vpt: [0.5, 0.1, 0.05, 0.01]
    adapter: [0.05, 0.01, 0.005, 0.001]
    lora: [0.05, 0.01, 0.005, 0.001]

# From Chen et al. (CVPR 2020): ranges of ImageNet class ids. Read as inclusive, they give its 190 classes.
# The paper prints 544 (Dutch oven) among the ships. That is taken to be a misprint of 554 (fireboat).
restricted_imagenet:
  airplane: [[404, 405], [895, 895]]
  automobile: [[609, 609], [627, 627], [817, 817]]
  bird: [[80, 100]]
  cat: [[281, 285]]
  dog: [[151, 268]]
  fish: [[389, 397]]
  frog: [[30, 32]]
  insect: [[300, 319]]
  ship: [[510, 510], [554, 554], [628, 628]]
  truck: [[555, 555], [569, 569], [675, 675], [864, 864], [867, 867]]
