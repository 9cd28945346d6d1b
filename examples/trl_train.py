"""A plain TRL script that `whyrl ablate --command` can drive, since it takes GRPOConfig from the command line.

The data files are JSONL, with a `prompt` and an `answer`. A completion is right if its last word is the answer.
"""

from dataclasses import dataclass

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, TrlParser


@dataclass
class ScriptArguments:
    model: str
    train_file: str
    eval_file: str


def correct(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    return [float(each[-1]["content"].split()[-1:] == [gold]) for each, gold in zip(completions, answer, strict=True)]


def load(file: str) -> Dataset:
    return Dataset.from_json(file).map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})


if __name__ == "__main__":
    script, config = TrlParser((ScriptArguments, GRPOConfig)).parse_args_and_config()
    trainer = GRPOTrainer(script.model, correct, config, load(script.train_file), load(script.eval_file))
    trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
    trainer.save_state()
