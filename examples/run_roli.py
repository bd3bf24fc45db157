"""Robust fine-tuning with RoLI. Takes the flags of `hf-roli train`:

accelerate launch examples/run_roli.py --model google/vit-base-patch16-224
"""

from hf_roli import RoLICallback, prepare_model
from hf_roli.cli import command_line, parse_train_flags


def main() -> None:
    flags, args = parse_train_flags()
    data = flags.load_data(args)  # load_images, subsampled to --max_train_samples
    labels = data["train"].features["label"].names
    model, processor = prepare_model(flags.model, labels, flags.method, args)  # a new head, then get_peft_model

    trainer = flags.trainer_class(  # AdversarialTrainer, unless --pretext adds a task
        model=model,
        args=args,
        train_dataset=data["train"],
        eval_dataset=data["validation"],
        unlabelled_dataset=data.get("unlabelled"),
        processing_class=processor,
        callbacks=[RoLICallback(flags.head_init)],
    )
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model()
    trainer.evaluate_robustness(data["test"], level=flags.level, max_samples=flags.max_eval_samples)


if __name__ == "__main__":
    with command_line():
        main()
