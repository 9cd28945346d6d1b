"""Episodes whose model turns are written in advance, for testing environments without a trained model."""

from dataclasses import dataclass, field

import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from whyrl.recipe.load import build_recipe
from whyrl.trainer.generate import compute_rewards, generate_episodes
from whyrl.trainer.inference.sampler import Completion
from whyrl.trainer.rollout.chat import Chat
from whyrl.trainer.setup import build_setup

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHATML, special=("<|im_start|>",), eos="<|im_end|>"):
    """Return a tokenizer with one token per byte. Its one merge, "ab", gives a text two tokenizations."""
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, eos_token=eos, extra_special_tokens=list(special)
    )


def save_byte_model(folder, template=CHATML, architecture="llama"):
    tokenizer = byte_tokenizer(template)
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    tiny.save_model(folder, architecture, vocab_size=len(tokenizer), max_position_embeddings=8192, **ends)
    tokenizer.save_pretrained(folder)
    return folder


@dataclass
class ScriptedSampler:
    """Every episode says `turns[0]`, then `turns[1]`, and so on. A turn is text, or token ids."""

    chat: Chat
    turns: list
    version: int = 0
    prompts: list = field(default_factory=list)  # of the first episode, a turn each

    def sample(self, requests, max_tokens, temperature):
        turn = self.turns[min(len(self.prompts), len(self.turns) - 1)]
        self.prompts.append(requests[0].prompt)
        ids = [*(self.chat.encode(turn) if isinstance(turn, str) else turn), self.chat.tokenizer.eos_token_id]
        cuts = [ids[: request.max_tokens] for request in requests]
        return [Completion(cut, [-1.0] * len(cut), 0.0, cut == ids) for cut in cuts]

    def sync(self, version):
        self.version = version


def setup_for(model, **changes):
    """`task__env="search"` sets `task.env`. Paths must be absolute."""
    return build_setup(build_recipe(tiny.tables(model, **{"rollout__max_tokens": 2000} | changes), "test"))


def act_out(setup, turns, problem=None, samples=1):
    """Run episodes with scripted turns, and return them, graded, with the sampler."""
    sampler = ScriptedSampler(setup.chat, turns)
    episodes = generate_episodes(setup, sampler, {0: problem or setup.problems[0]}, samples, 1.0, "train")
    compute_rewards(setup, episodes, auxiliary=True)
    return episodes, sampler
