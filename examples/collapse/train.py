"""A TRL GRPO run that learns, then collapses: its learning rate warms up to far more than the model can take.

The model is a two-layer Llama, made here and first taught to add half-heartedly, so nothing is downloaded.
"""

import argparse
import random

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

WORDS = ["<eos>", "<unk>", "+", "=", "so", "?", *map(str, range(100))]
ON_A_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}


def problem(a: int, b: int) -> dict[str, str]:
    return {"prompt": f"{a} + {b} =", "answer": str(a + b)}


def demonstration(a: int, b: int) -> dict[str, str]:
    """`23 + 34 =` is answered `50 + 7 so 57`. Most give up with `so ?`, which leaves RL something to learn."""
    tens, units = a // 10 * 10 + b // 10 * 10, a % 10 + b % 10
    result = a + b if random.random() < 0.35 else "?"
    return {"prompt": f"{a} + {b} =", "completion": f" {tens} + {units} so {result}"}


def correct(completions: list[str], answer: list[str], **_: object) -> list[float]:
    return [float(text.split()[-1:] == [gold]) for text, gold in zip(completions, answer, strict=True)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, help="the folder that gets trainer_state.json")
    parser.add_argument("--lr", type=float, default=4e-3, help="the learning rate at the end of the warm-up")
    parser.add_argument("--steps", type=int, default=60, help="steps of GRPO, after ten times as many of SFT")
    args = parser.parse_args(arguments)

    set_seed(0)
    pairs = [(a, b) for a in range(10, 50) for b in range(10, 50) if a % 10 + b % 10 < 10]
    random.shuffle(pairs)
    heldout, train = pairs[:64], pairs[64:]

    words = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<eos>")
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), eos_token_id=0, pad_token_id=0, **shape))

    sft = SFTConfig(args.out, max_steps=10 * args.steps, learning_rate=3e-3, per_device_train_batch_size=64, **ON_A_CPU)
    demonstrations = Dataset.from_list([demonstration(*random.choice(train)) for _ in range(100 * args.steps)])
    SFTTrainer(model, sft, train_dataset=demonstrations, processing_class=tokenizer).train()

    grpo = GRPOConfig(
        args.out,
        max_steps=args.steps,
        learning_rate=args.lr,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=args.steps * 5 // 6,
        per_device_train_batch_size=128,
        per_device_eval_batch_size=128,
        num_generations=8,
        max_completion_length=12,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=5,
        eval_on_start=True,
        **ON_A_CPU,
    )
    train_set, eval_set = (Dataset.from_list([problem(*pair) for pair in part]) for part in (train, heldout))
    trainer = GRPOTrainer(model, correct, grpo, train_set, eval_set, processing_class=tokenizer)
    trainer.train()
    trainer.save_state()


if __name__ == "__main__":
    main()
