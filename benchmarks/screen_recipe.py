"""Train with the flags of `hf-roli train`, and score held-out images under the validation attack.

    python benchmarks/screen_recipe.py --model MODEL --dataset my_photos/ --held_out_samples 154 --max_steps 260

The test split is not scored, so the result may choose a recipe. The last step is scored, not the best checkpoint.
"""

import argparse
import time

from datasets import concatenate_datasets

from hf_roli.data.splits import sample_stratified
from hf_roli.pipelines.parsing import OptionParser
from hf_roli.pipelines.training import JOB_CLASSES, build_trainer, configure_fine_tuning
from hf_roli.utils.devices import retain_freed_memory


def hold_out_images(data, count):
    """Return the training split without `count` stratified images, and the validation split with them."""
    train = data["train"]
    rows = sorted(sample_stratified(list(train["label"]), count)) if count else []
    remaining = train.select(sorted(set(range(len(train))).difference(rows)))
    return remaining, concatenate_datasets([data["validation"], train.select(rows)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--held_out_samples", type=int, default=0, help="Training images that join the validation set.")
    own, flags = parser.parse_known_args()
    values = vars(OptionParser(JOB_CLASSES["train"]).parse_args(flags))
    config, args = configure_fine_tuning({"eval_strategy": "no", "save_strategy": "no"} | values)
    data = config.load_data(args)
    data["train"], held_out = hold_out_images(data, own.held_out_samples)
    trainer = build_trainer(config, args, data)
    start = time.process_time()
    trainer.train()
    minutes = (time.process_time() - start) / 60
    trainer.save_model()
    metrics = trainer.evaluate(held_out)
    print(
        f"{100 * metrics['eval_clean_accuracy']:.1f} / {100 * metrics['eval_robust_accuracy']:.1f} "
        f"on {len(held_out)} images, adversarial loss {metrics['eval_robust_loss']:.3f}, "
        f"after {minutes:.1f} CPU minutes of training"
    )


if __name__ == "__main__":
    with retain_freed_memory():
        main()
