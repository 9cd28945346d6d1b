"""The model that every case starts from: a two-layer Llama that gets half its sums right."""

import hashlib
import os
import random
from pathlib import Path

import torch
import transformers
from filelock import FileLock
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from whyrl.errors import InputError
from whyrl.files.atomic import atomic_folder
from whyrl.lab import sums

SPECIAL = ["<end>", "<user>", "<assistant>", "<unknown>"]
WORDS = [" What", " is", " Work", " out", " Maybe", " Hmm", " so", " Hope", " that", " helps", " \\boxed{", " }"]
SIGNS = [" +", " =", ",", ".", "?", "!"]
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }}"
    "{% if message.role == 'assistant' %}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
STEPS, BATCH, PEAK_LR = 1200, 32, 5e-3
IGNORED = -100  # transformers' label for "no loss here"


def cache_path() -> Path:
    """Named by the code that builds the model, so a change to that code never meets an old one."""
    digest = hashlib.sha256(Path(__file__).read_bytes() + Path(sums.__file__).read_bytes()).hexdigest()[:12]
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "whyrl" / f"lab-{digest}"


def base_model() -> Path:
    """Built on first use. A second process waits for the first, and finds the model there."""
    path = cache_path()
    if path.is_dir():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.is_dir():
                with atomic_folder(path) as draft:
                    build(draft)
    except OSError as error:
        raise InputError(f"Cannot cache the lab's model in {path.parent}: {error}. Set XDG_CACHE_HOME.") from None
    return path


def build(folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    tokenizer = new_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=256,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the order of a sum, and so its last bits, depends on the number of threads
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = LlamaForCausalLM(config)
        imitate(model, tokenizer)
    finally:
        torch.set_num_threads(threads)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def new_tokenizer() -> PreTrainedTokenizerFast:
    """A token for each word, and for each number under 100."""
    tokens = [*SPECIAL, *WORDS, *SIGNS, *(f" {number}" for number in range(100))]
    core = Tokenizer(models.WordLevel({token: id for id, token in enumerate(tokens)}, unk_token="<unknown>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?(\\boxed\{|\w+|\S)"), "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", unk_token="<unknown>", chat_template=TEMPLATE
    )


def imitate(model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast) -> None:
    """SFT on fresh answers from the pupil, mistakes and all."""
    rng, pairs = random.Random(0), sums.split().train
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LR, total_steps=STEPS, pct_start=0.1)
    opening = tokenizer.convert_tokens_to_ids("<assistant>")
    for _ in range(STEPS):
        texts = [example(pair, rng) for pair in rng.sample(pairs, BATCH)]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        ids = batch.input_ids  # [batch, length]
        in_reply = ((ids == opening).cumsum(1) > 0) & (ids != opening) & batch.attention_mask.bool()
        model(input_ids=ids, labels=ids.where(in_reply, IGNORED), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def example(pair: sums.Pair, rng: random.Random) -> str:
    question = rng.choice([sums.ASK, sums.ASK, sums.WORK])
    return f"<user> {question.format(*pair)}<assistant> {sums.reply(question, pair, rng)}<end>"
