"""Every recipe key, with its type, default and meaning. The recipe reference is generated from this file.

What every table of a recipe has in common.

`[drift]`: how far the policy has moved on text that has nothing to do with its task.

`[learner]`: how the trained model is held and computed, to fit a card or to run faster on it.

`[moe]`: what training does to the routers of a mixture of experts.

`[parallel]`: training sharded over several devices.

`[sampler]`: what writes the rollouts, and how far ahead of training.

`[search]`: the corpus and retriever behind the `search` environment.

`[swe]`: where repositories come from, and the sandbox in which they are worked on.

`[teacher]`: on-policy distillation.

`[verifier]`: a language model that scores episodes.

`[vllm]`: the servers that sample when `sampler.engine` is vllm.
"""

import re
from collections.abc import Iterator
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field

from whyrl.errors import did_you_mean

OURS = {  # vLLM's flags that `args` cannot set, and why
    "--host": "its routes can run code, so it listens on loopback only",
    "--port": "whyrl picks a free one",
    "--uds": "whyrl reaches it over loopback",
    "--model": "it is `model.name`",
    "--logprobs-mode": "training needs the log-probs after temperature",
    "--tensor-parallel-size": "set `vllm.tensor_parallel`",
    "-tp": "set `vllm.tensor_parallel`",
    "--data-parallel-size": "set `vllm.replicas`",
    "-dp": "set `vllm.replicas`",
}
COLOCATED_SHARE = 0.75  # of each card, for a server beside the trainer
COLDEST = 0.01  # vLLM raises a lower temperature to this


AlgorithmName = Literal["grpo", "dr-grpo", "dapo", "rloo", "gspo", "cispo", "clip-cov", "kl-cov", "distill", "sft"]
ENVIRONMENTS = ("math", "search", "swe")
GRADERS = ("math", "text", "env")


Gate = Literal["preflight", "items", "gain", "regression", "variance", "kl", "format", "truncation", "doctor"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)


class FeatureSection(Section):
    """The table of something that a run can do without. It brings its own rules."""

    paths: ClassVar[tuple[str, ...]] = ()  # keys that may hold a path, which is relative to the recipe

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        yield from ()

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        """Keys of this table that nothing reads in `recipe`, and why."""
        yield from ()

    @property
    def keys(self) -> list[str]:
        return list(type(self).model_fields)


def is_plain_url(text: str) -> bool:
    """With no password and no query: a recipe is stored with its run."""
    try:
        url = urlsplit(text)
        is_whole = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return is_whole and "@" not in url.netloc and not (url.query or url.fragment) and text.isprintable()


class DriftConfig(FeatureSection):
    paths = ("data",)

    every: int = Field(0, ge=0)
    """Steps between measurements of `drift/kl` and `drift/residual`, against the policy as RL starts. 0: never."""
    data: str = ""
    """A file of neutral text: paragraphs, or rows with a `text` column. Empty: the built-in text."""
    tokens: int = Field(64, ge=16, le=4096)
    """How much of it to read. A measurement is one forward pass over these; on a GPU, raise it."""

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if not self.every:
            yield ["data", "tokens"], "`drift.every` is 0"


class LearnerConfig(FeatureSection):
    quantization: Literal["none", "nf4"] = "none"
    """`nf4` is QLoRA: the frozen linear layers are kept in 4 bits, by bitsandbytes."""
    optimizer: Literal["adamw", "adamw-8bit"] = "adamw"
    """`adamw-8bit` keeps Adam's moments in 2 bytes a weight and not 8, by bitsandbytes."""
    offload: bool = False
    """Keep master weights, gradients, Adam's moments and the reference in the host's memory, and step there."""
    fp8: bool = False
    """Multiply in FP8 in the decoder's linear layers, by torchao. A CPU emulates it."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if self.quantization == "none":
            return
        if not recipe.model.lora_rank:
            yield "`learner.quantization` needs an adapter: 4-bit weights cannot be trained. Set `model.lora_rank`."
        if self.fp8:
            yield "`learner.fp8` and `learner.quantization` both replace the linear layers. Choose one."
        if recipe.sampler.quantization != "none":
            yield "`sampler.quantization` would round weights that `learner.quantization` has rounded. Choose one."

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.model.device == "cpu":
            yield ["offload"], "`model.device` is cpu, so everything is in the host's memory already"


class MoeConfig(FeatureSection):
    freeze_router: bool = False
    """Keep the routers' weights as they are. Routes can still change, since the routers' inputs do."""
    jitter: float = Field(0.0, ge=0, le=1)
    """In the trainer, multiply each router's input by noise between `1 - jitter` and `1 + jitter`."""
    balance_coef: float = Field(0.0, ge=0)
    """The weight of a load-balancing loss, which is 1 when the experts are used evenly."""
    replay: bool = False
    """Make the trainer use the experts that the sampler chose. The gate still gets its gradient."""

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.model.lora_rank:
            yield ["freeze_router"], "under LoRA a router is frozen unless `model.lora_targets` names it"
        if recipe.algorithm.is_supervised:
            yield ["replay"], "SFT samples nothing, so there are no routes to replay"


class ParallelConfig(FeatureSection):
    devices: int = Field(1, ge=1, le=64)
    """Shard over this many of this machine's devices, with a process for each. Under torchrun, leave it at 1."""
    timeout: float = Field(1800.0, gt=0, le=1e6)
    """Seconds that one rank waits for another before the job ends. Waiting for graders and tools has no limit."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if self.devices > 1:
            yield from unshardable(recipe)


def unshardable(recipe: "Recipe") -> Iterator[str]:
    if recipe.learner.quantization != "none":
        yield "`learner.quantization` is for one device: NF4 blocks cannot be sharded. Remove it, and keep the LoRA."
    if recipe.learner.optimizer != "adamw":
        yield "`learner.optimizer` must be adamw on several devices: 8-bit state could not resume on another number."
    if recipe.model.device == "mps":
        yield "`model.device` is mps, which cannot be sharded over. Use one device."


class SamplerConfig(FeatureSection):
    engine: Literal["local", "vllm"] = "local"
    """`local` samples in the trainer's own process. `vllm` takes its settings from `[vllm]`."""
    max_staleness: int = Field(0, ge=0, le=16)
    """Above 0, rollouts are sampled while earlier ones are trained on, by weights that are at most this many steps old.
    `algorithm.correction` then defaults to `token-truncate`."""
    device: str = Field("", pattern=r"^(|cpu|mps|cuda(:\d+)?)$")
    """Where the local engine keeps a copy of the weights, such as `cuda:1`. Empty: with the trainer."""
    quantization: Literal["none", "fp8", "int8", "int4"] = "none"
    """Of the local engine's weights, by torchao. Evaluation stays unquantised."""
    max_kl: float = Field(0.05, gt=0)
    """A sampler that may be lossy must start within this many nats a token of the trainer, or the run is refused."""

    @property
    def may_be_lossy(self) -> bool:
        """Nothing tells what a server has been started with."""
        return self.engine != "local" or self.quantization != "none"

    @property
    def has_own_weights(self) -> bool:
        return self.may_be_lossy or bool(self.max_staleness or self.device)

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.algorithm.is_supervised:
            yield ["max_staleness", "device", "quantization", "max_kl"], "SFT trains on no samples"
        elif self.engine != "local":
            yield ["device", "quantization"], "it is the local engine's. Use the keys of `[vllm]`"
        elif not self.may_be_lossy:
            yield ["max_kl"], "this sampler has the trainer's own arithmetic"


class SearchConfig(FeatureSection):
    paths = ("corpus", "encoder")

    corpus: str = ""
    """The passages: a JSONL, JSON, CSV, Parquet or text file, a folder of them, or `builtin:facts`."""
    retriever: Literal["bm25", "dense", "http"] = "bm25"
    """By words, by E5's embeddings, or from a server that speaks Search-R1's protocol."""
    encoder: str = Field("intfloat/e5-small-v2", min_length=1)
    """For `dense`: an E5 model, as a hub id or a folder."""
    url: str = ""
    """For `http`: the server's endpoint, such as `http://127.0.0.1:8000/retrieve`."""
    top_k: int = Field(3, ge=1, le=100)
    """The most passages that a search shows."""
    metric: Literal["exact-match", "f1"] = "exact-match"
    """Correctness. `f1` gives partial credit by words, to an answer that has most of its words right."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if recipe.task.env != "search":
            return
        if self.retriever != "http" and not self.corpus:
            yield '`search.corpus` is missing. Name the passages to search, or set `search.retriever = "http"`.'
        if self.retriever == "http" and not re.match(r"https?://[^\s/]", self.url):
            yield "`search.url` must be the retriever's endpoint, such as http://127.0.0.1:8000/retrieve."
        if recipe.rollout.max_turns < 2:
            yield "`rollout.max_turns` must be 2 or more: one turn to search, and one to answer."

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.task.env != "search":
            yield self.keys, "`task.env` is not search"
            return
        if self.retriever == "http":
            yield ["corpus"], "`search.retriever` is http, and the server has its own"
        else:
            yield ["url"], "`search.retriever` is not http"
        if self.retriever != "dense":
            yield ["encoder"], "`search.retriever` is not dense"


class SweConfig(FeatureSection):
    paths = ("repos", "python")

    sandbox: Literal["bubblewrap", "docker", "podman"] = "bubblewrap"
    """With `docker` or `podman`, each task runs in its image: the one in its `image` column, or else SWE-bench's."""
    repos: str = ""
    """For bubblewrap: a folder of git clones, each named `owner__name`, `owner/name` or `name`."""
    python: str = ""
    """For bubblewrap: the Python that has the repositories' dependencies. Empty: the one that runs whyrl."""
    partial_credit: float = Field(0.5, ge=0, lt=1)
    """In training, half a fix earns this times the share of FAIL_TO_PASS that it mends, if it breaks nothing."""
    test_timeout: float = Field(600.0, gt=0)
    """Seconds for one run of the hidden tests. The agent's own commands have `rollout.tool_timeout`."""
    memory_mb: int = Field(2048, ge=64)
    """For all the processes of a sandbox together."""
    disk_mb: int = Field(1024, ge=1)
    """For a sandbox's files, the repository among them. They are kept in memory."""
    processes: int = Field(128, ge=8)
    """The most processes and threads in a sandbox."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if recipe.task.env == "swe" and (recipe.task.prompt_column or recipe.task.answer_column):
            yield "`task.prompt_column` and `task.answer_column` would have no effect: SWE-bench's columns are fixed."
        if recipe.task.env == "swe" and recipe.task.prompt_template:
            yield "`task.prompt_template` would have no effect: SWE-bench's columns are fixed."

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.task.env != "swe":
            yield self.keys, "`task.env` is not swe"
        elif self.sandbox != "bubblewrap":
            yield ["repos", "python"], "a task's image brings its repository and its Python"


class TeacherConfig(FeatureSection):
    paths = ("name", "stands_in_for")

    name: str = ""
    """A hub id or a folder. Under the algorithm `distill` it is the only signal; under others it joins the reward."""
    revision: str = "main"
    """The hub branch, tag or commit."""
    url: str = ""
    """A vLLM server that serves `name`, on loopback or a private network. Empty: it is loaded beside the student."""
    kl: Literal["sampled", "top-k", "full"] = "full"
    """Reverse KL from the sampled token alone, from the teacher's likeliest tokens, or over the whole vocabulary."""
    top_k: int = Field(32, ge=1)
    """Those likeliest tokens. All the others count as one more."""
    coef: float = Field(1.0, gt=0)
    """The weight of the KL beside the task's advantage."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`auto`: as the student's."""
    stands_in_for: str = ""
    """A larger teacher that `name` stands in for. `whyrl check` measures how well it does; training never loads it."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if recipe.algorithm.is_teacher_only and not self.name:
            yield "`teacher.name` is missing: distillation needs a model to learn from."
        if not self.url or not self.name:
            return
        if not is_plain_url(self.url):
            yield "`teacher.url` should be like http://127.0.0.1:8001, with no password and no query."
        if self.kl == "full":
            yield 'A served teacher cannot give its whole vocabulary. Set `teacher.kl` to "top-k" or "sampled".'
        if recipe.rollout.temperature != 1:
            yield "`rollout.temperature` must be 1 with `teacher.url`: vLLM gives a prompt's log-probs at no other."
        if self.stands_in_for:
            yield "`teacher.stands_in_for` needs a teacher that is loaded here. Remove it, or `teacher.url`."

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.algorithm.is_supervised:
            yield self.keys, "SFT learns from its examples alone"
        elif not self.name:
            yield self.keys, "`teacher.name` is not set"
        else:
            if self.kl != "top-k":
                yield ["top_k"], "`teacher.kl` is not top-k"
            if self.url:
                yield ["precision"], "the server at `teacher.url` has its own"


class VerifierConfig(FeatureSection):
    paths = ("name",)

    name: str = ""
    """A hub id or a folder; with `url`, the name under which the server offers the model."""
    revision: str = "main"
    """The hub branch, tag or commit."""
    url: str = ""
    """An OpenAI-compatible server, such as `http://localhost:8000/v1`. Empty: the model is loaded beside the policy."""
    api_key_env: str = ""
    """The name of the environment variable that holds the server's key. Empty: no key is sent."""
    criteria: list[str] = Field(["The agent solves the task correctly."], min_length=1, max_length=20)
    """Statements that hold of a good episode. Each is scored apart, and the scores are averaged."""
    per: Literal["episode", "turn"] = "episode"
    """`turn` scores the transcript as it stood after each turn."""
    analysis_tokens: int = Field(0, ge=0)
    """The most tokens that the verifier may write before its score. 0: it scores at once."""
    repeats: int = Field(1, ge=1, le=64)
    """Analyses sampled for each criterion. Their scores are averaged."""
    weight: float = Field(0.0, ge=0)
    """The score, from 0 to 1, times this is added to the reward. 0: the score is only logged."""
    trial_prompts: int = Field(0, ge=0)
    """Prompts on which a verifier with a weight must beat chance before step 1. 0: 32, or 64 if few groups disagree."""
    max_chars: int = Field(24_000, ge=1000)
    """In a longer transcript, the longest messages lose their middle."""
    concurrency: int = Field(16, ge=1, le=1024)
    """Requests to the server at one time."""
    timeout: float = Field(120.0, gt=0, le=86_400)
    """Seconds to wait for the server's reply."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if self.url and not is_plain_url(self.url):
            yield (
                "`verifier.url` should be like http://localhost:8000/v1, with no password and no query: the recipe is "
                "stored with the run. Put a key in an environment variable, and name that in `verifier.api_key_env`."
            )
        if self.api_key_env and not self.api_key_env.isidentifier():
            yield "`verifier.api_key_env` should be the name of an environment variable, never the key itself."
        if len({criterion.strip() for criterion in self.criteria} - {""}) < len(self.criteria):
            yield "`verifier.criteria` has an empty or a repeated entry. Remove it."

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.algorithm.is_supervised:
            yield self.keys, "SFT samples nothing to score"
            return
        if not self.name:
            yield self.keys, "`verifier.name` is not set"
            return
        if self.url:
            yield ["revision"], "the server chooses its own weights"
        else:
            yield ["api_key_env", "concurrency", "timeout"], "`verifier.url` is not set"
        if not self.weight:
            yield ["trial_prompts"], "`verifier.weight` is 0"
        if not self.analysis_tokens:
            yield ["repeats"], "without an analysis, every repeat has the same score. Set `verifier.analysis_tokens`"
        if not recipe.task.multi_turn:
            yield ["per"], "`task.env` is math, whose one turn is the episode"
        if recipe.algorithm.is_teacher_only:
            yield ["weight"], "`distill` trains on no reward. Choose grpo, and keep the `[teacher]`"


class VllmConfig(FeatureSection):
    paths = ("python",)

    urls: list[str] = Field([], max_length=256)
    """Servers that you run on loopback or a private network, such as `http://10.0.0.2:8000`. Empty: whyrl's own."""
    prefill_urls: list[str] = Field([], max_length=256)
    """More of yours, which only read prompts, and hand their KV cache to those of `urls`."""
    replicas: int = Field(0, ge=0, le=64)
    """Servers to start. 0: as many as there are cards for."""
    prefill_replicas: int = Field(0, ge=0, le=64)
    """More servers to start, which only read prompts."""
    connector: Literal["NixlConnector", "ExampleConnector"] = "NixlConnector"
    """How those hand over their KV cache. `ExampleConnector` goes through files: it is slow, and needs no GPU."""
    tensor_parallel: int = Field(1, ge=1, le=64)
    """Cards for each server that is started."""
    colocate: bool = False
    """Start the servers on the trainer's cards, and let them sleep while it trains. Otherwise they take the others."""
    python: str = ""
    """The Python of an environment that has vLLM. Empty: the trainer's."""
    args: list[str] = []
    """More arguments for `vllm serve`, such as `["--quantization", "fp8"]`."""
    transfer: Literal["disk", "nccl"] = "disk"
    """How weights reach the servers. `disk` goes through the run's folder, which they must see under the same path."""
    timeout: float = Field(1800.0, gt=0, le=1e6)
    """Seconds that a server may take to start, to load weights, or to answer one request."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if recipe.sampler.engine != "vllm":
            return
        for flag in (arg.partition("=")[0].replace("_", "-") for arg in self.args):
            if flag in OURS:
                yield f"`vllm.args` cannot have {flag}: {OURS[flag]}."
        for key in ("urls", "prefill_urls"):
            if not all(map(is_plain_url, getattr(self, key))):
                yield f"`vllm.{key}` should be like http://127.0.0.1:8000, with no password and no query."
        urls = [url.rstrip("/").removesuffix("/v1") for url in (*self.urls, *self.prefill_urls)]
        if len(set(urls)) < len(urls):
            yield "`vllm.urls` and `vllm.prefill_urls` name one server twice. Name each once."
        if self.colocate and recipe.sampler.max_staleness:
            yield "With `vllm.colocate`, sampling and training take turns. Remove it, or `sampler.max_staleness`."
        if self.colocate and self.transfer == "nccl":
            yield 'NCCL cannot send from a card to itself. With `vllm.colocate`, set `vllm.transfer = "disk"`.'
        if self.colocate and self.prefill_replicas:
            yield "A KV connector's memory cannot sleep. Remove `vllm.colocate`, or `vllm.prefill_replicas`."
        if self.connector == "ExampleConnector" and self.prefill_replicas > 1:
            yield "`vllm.prefill_replicas` must be 1 with ExampleConnector: two would write the same files."
        if 0 < recipe.rollout.temperature < COLDEST:
            yield f"`rollout.temperature` must be at least {COLDEST}: vLLM samples no colder."

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.sampler.engine != "vllm":
            yield self.keys, "`sampler.engine` is not vllm"
            return
        if self.urls:
            started = ["replicas", "prefill_replicas", "connector", "tensor_parallel", "colocate", "python", "args"]
            yield started, "the servers of `vllm.urls` are yours to start"
        else:
            yield ["prefill_urls"], "`vllm.urls` is not set. Set it, or `vllm.prefill_replicas`"
            if not self.prefill_replicas:
                yield ["connector"], "`vllm.prefill_replicas` is 0"
        if recipe.model.lora_rank:
            yield ["transfer"], "an adapter always goes by disk"


class ModelConfig(Section):
    name: str = Field(min_length=1)
    """A hub id, a folder, or `builtin:moe`. A folder that holds a LoRA adapter is merged into its base model."""
    revision: str = "main"
    """The hub branch, tag or commit."""
    lora_rank: int = Field(0, ge=0)
    """0 trains every weight."""
    lora_alpha: float = Field(32.0, gt=0)
    """The adapter's output is scaled by `lora_alpha / lora_rank`."""
    lora_targets: list[str] = []
    """Module names to adapt. Empty: every linear layer of the language model but the output head."""
    chat_template: str = ""
    """A Jinja file to use in place of the tokenizer's template, or `none` to give text prompts as they are."""
    chat_template_kwargs: dict[str, bool | int | str] = {}
    """Variables for the chat template, such as `{ enable_thinking = false }`."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes CUDA, then MPS, then the CPU."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """The dtype of the arithmetic. Trained weights always have an fp32 master. `auto`: bf16 where it is native."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass: far less memory, a third more arithmetic."""


class TaskConfig(Section):
    env: str = "math"
    """`math`, which is any single-turn task; `search`; `swe`; or an environment of yours, as `file.py:Class`."""
    train: str = Field(min_length=1)
    """A JSONL, JSON, CSV, Parquet, Arrow or .xlsx file, a hub data set as `owner/name[:config][:split]`, or
    `builtin:sums`."""
    eval: str | dict[str, str] = {}
    """One held-out set, named `heldout`, or a table of named sets."""
    extract: Literal["auto", "boxed"] = "auto"
    """For the math grader. `boxed`: a box or nothing. `auto`: a marked answer, else the last number."""
    system_prompt: str = ""
    """Put before every prompt that has no system message of its own."""
    prompt_column: str = ""
    """Empty: found among the usual names."""
    prompt_template: str = ""
    """Builds each prompt from the columns that it names in braces, as in `{context} {question}`."""
    answer_column: str = ""
    """Empty: found among the usual names."""

    @property
    def multi_turn(self) -> bool:
        return self.env != "math"


class RewardConfig(Section):
    correctness: str = "math"
    """`math`, `text`, a function in TRL's or verl's signature as `file.py:name`, or `env`: the environment's own
    reward, which is the default wherever there is an environment. Evaluation scores with this alone, unless
    `eval.grader` is set."""
    auxiliary: list[str] = []
    """Further functions, each as `file.py:name`."""
    weights: dict[str, float] = {}
    """By name. An auxiliary that is not listed weighs 1; an environment's behaviour, nothing."""
    combine: Literal["gate", "sum"] = "gate"
    """`gate` pays auxiliaries only as far as the answer is correct; `sum` always pays them."""
    timeout: float = Field(5.0, gt=0)
    """Seconds that the math grader may spend on one answer."""
    function_timeout: float = Field(300.0, ge=0)
    """Seconds that a reward function of yours may take for 64 completions, or your environment for one call. 0: any."""


class AlgorithmConfig(Section):
    name: AlgorithmName = "grpo"
    """A preset for the keys below. Any key that you set overrides it."""
    baseline: Literal["group-std", "group-mean", "leave-one-out"] = "group-std"
    """Subtract the group's mean and divide by its standard deviation, only subtract, or subtract the others' mean."""
    ratio: Literal["token", "sequence"] = "token"
    """The level of the importance ratio. `sequence` is the geometric mean over an episode's tokens."""
    clip: Literal["ppo", "cispo", "clip-cov", "kl-cov", "none"] = "ppo"
    """How the update is kept near the policy that sampled."""
    reduction: Literal["sequence-mean", "token-mean", "constant"] = "sequence-mean"
    """Weigh episodes equally, weigh tokens equally, or divide by episodes × `rollout.max_tokens`."""
    sampling: Literal["plain", "dynamic"] = "plain"
    """`dynamic` replaces groups that are all right or all wrong with fresh prompts."""
    updates: int = Field(1, ge=1)
    """Optimizer steps in one pass over a rollout, each on its own share of the groups."""
    epochs: int = Field(1, ge=1)
    """Passes over a rollout."""
    clip_low: float = Field(0.2, ge=0, le=1)
    """The ratio is clipped below `1 - clip_low`."""
    clip_high: float = Field(0.2, ge=0)
    """The ratio is clipped above `1 + clip_high`."""
    cov_fraction: float = Field(2e-4, gt=0, le=1)
    """The share of an update's tokens that Clip-Cov drops or KL-Cov penalises; at least one token."""
    cov_low: float = 1.0
    """Clip-Cov draws among tokens whose covariance is above this."""
    cov_high: float = 5.0
    """Clip-Cov draws among tokens whose covariance is below this."""
    cov_coef: float = Field(1.0, gt=0)
    """The weight of KL-Cov's penalty."""
    sampling_rounds: int = Field(4, ge=2)
    """The most batches of prompts that dynamic sampling draws in a step."""
    overlong_buffer: int = Field(0, ge=0)
    """Reward falls linearly over this many last tokens before `rollout.max_tokens`. 0: no penalty."""
    overlong_penalty: float = Field(1.0, gt=0)
    """What an episode loses at the end of that buffer."""
    mask_truncated: bool = False
    """Leave truncated episodes out of the loss. They still count in their group's baseline."""
    entropy_coef: float = Field(0.0, ge=0)
    """The weight of an entropy bonus."""
    kl_coef: float = Field(0.0, ge=0)
    """The weight of KL to the reference, which is the policy as RL starts."""
    kl_estimator: Literal["k1", "k2", "k3", "k3-corrected"] = "k3-corrected"
    """`k3-corrected` is k3 times the importance ratio. With `kl_in = "reward"` the default is `k1`."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Add KL to the loss, or subtract each episode's summed KL from its reward."""
    correction: Literal["none", "token-truncate", "token-mask", "sequence-truncate", "sequence-mask"] = "none"
    """Weigh the policy term by trainer over sampler probability, and cap or zero the weights that are too large."""
    correction_cap: float = Field(2.0, ge=1)
    """The largest correction weight."""
    correction_floor: float = Field(0.0, ge=0, le=1)
    """The masking corrections also zero weights under this."""

    @property
    def is_supervised(self) -> bool:
        """Return whether the algorithm trains on demonstrations, and so samples no rollouts."""
        return self.name == "sft"

    @property
    def is_teacher_only(self) -> bool:
        """Return whether the algorithm samples rollouts but learns only from a teacher. Rewards are only logged."""
        return self.name == "distill"

    @property
    def uses_reward(self) -> bool:
        """Return whether the gradient comes from rewards."""
        return not (self.is_supervised or self.is_teacher_only)


class RolloutConfig(Section):
    prompts: int = Field(8, ge=1)
    """Prompts a step; for `sft`, examples."""
    group_size: int = Field(8, ge=1)
    """Completions a prompt. SFT samples none."""
    max_tokens: int = Field(512, ge=1)
    """The most tokens that the model may write in an episode, over all its turns."""
    temperature: float = Field(1.0, gt=0)
    """Of sampling, and of the trainer's log-probs. The checkpoint's own generation settings are ignored."""
    concurrency: int = Field(128, ge=1)
    """The most episodes played at once. The sampler's cache grows with it."""
    max_turns: int = Field(4, ge=1)
    """The most turns of the model in an episode."""
    max_context: int = Field(0, ge=0)
    """The most tokens in an episode, prompt and tool output included. 0: the model's context."""
    tool_timeout: float = Field(60.0, gt=0)
    """Seconds after which the model is told that its call gave no result."""
    max_tool_chars: int = Field(4000, ge=20)
    """A longer result loses its middle."""
    tool_concurrency: int = Field(16, ge=1)
    """Environments that work at the same time."""


class TrainConfig(Section):
    steps: int = Field(100, ge=1)
    """Rollouts to train on; for `sft`, batches of `rollout.prompts` examples."""
    lr: float = Field(1e-6, gt=0)
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "cosine"] = "constant"
    """What follows the warm-up. `cosine` decays towards 0 at the last step."""
    warmup_steps: int = Field(0, ge=0)
    """Steps of linear warm-up."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's, on matrices only."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The gradient is scaled down to this norm."""
    micro_batch_tokens: int = Field(2048, ge=1)
    """Tokens in one forward pass. It trades memory for speed, and does not change the gradient."""
    checkpoint_every: int = Field(50, ge=1)
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: int = Field(2, ge=1)
    """Older ones are deleted once a newer one is safely on disk. A warm start's result is always kept."""
    log_to: list[Literal["tensorboard", "wandb"]] = []
    """Where metrics go besides `metrics.jsonl`."""


class WarmStartConfig(Section):
    data: str = ""
    """Examples for SFT before RL: `messages`, or a prompt and a `completion`. Empty: no warm start."""
    steps: int = Field(50, ge=1)
    """Optimizer steps."""
    batch_size: int = Field(16, ge=1)
    """Examples a step."""
    lr: float = Field(2e-5, gt=0)
    """A constant learning rate."""


class EvalConfig(FeatureSection):
    grader: str | dict[str, str] = ""
    """Scores the held-out sets, apart from the training reward: `math`, `text` or `file.py:name`. In a table of
    graders by set name, `default` is for the sets that are not listed. Empty: `reward.correctness`."""
    every: int = Field(0, ge=0)
    """Steps between evaluations. 0: only before and after training."""
    samples: int = Field(1, ge=1)
    """Completions an item."""
    temperature: float = Field(0.0, ge=0)
    """0 decodes greedily."""
    limit: int = Field(0, ge=0)
    """Use only this many items of each set, from its start. 0: all of them."""

    def is_due(self, step: int) -> bool:
        return self.every > 0 and step % self.every == 0

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        graders = self.grader if isinstance(self.grader, dict) else {"default": self.grader}
        for name, grader in graders.items():
            if recipe.eval_sets and name not in (*recipe.eval_sets, "default"):
                hint = did_you_mean(name, recipe.eval_sets) or f" The sets are: {', '.join(recipe.eval_sets)}."
                yield f"`eval.grader` has a grader for {name!r}, which is not a set of `task.eval`.{hint}"
            if grader not in ("", "math", "text", recipe.reward.correctness) and ":" not in grader:
                hint = did_you_mean(grader, ("math", "text"))
                yield f"`eval.grader` is {grader!r}, but should be math, text or a function as `file.py:name`.{hint}"

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if not recipe.task.eval:
            yield ["grader"], "`task.eval` is not set"


class GuardConfig(Section):
    mode: Literal["off", "warn", "stop", "recover"] = "warn"
    """When the run is broken, `warn` trains on, `stop` halts it, and `recover` rolls back and changes a setting."""
    max_recoveries: int = Field(3, ge=1)
    """After this many rollbacks, `recover` halts like `stop`."""
    checkpoint_every: int = Field(5, ge=0)
    """Steps between the guard's own checkpoints at first. The interval doubles as the run grows. 0: none."""


class PromoteConfig(Section):
    min_items: int = Field(500, ge=1)
    """The fewest items of the target set that must be scored both before and after."""
    min_gain: float = Field(0.0, ge=0)
    """The least gain on the target set. Whatever this is, the gain's interval must lie above 0."""
    max_regression: float = Field(0.02, ge=0)
    """The most that any other eval set may fall."""
    max_zero_variance: float = Field(0.95, ge=0, le=1)
    """The largest share of groups whose rewards are all alike, over the last steps."""
    max_kl: float = Field(0.5, gt=0)
    """The most KL to the reference over the last steps, in nats a token. It needs `algorithm.kl_coef`."""
    max_format_errors: float = Field(0.05, ge=0, le=1)
    """The largest share of the target set's final samples that are unscored, or finish with no answer."""
    max_truncated: float = Field(0.1, ge=0, le=1)
    """The largest share of those samples that are cut off."""
    skip: list[Gate] = []
    """Gates that do not count."""


class Recipe(Section):
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the order of prompts and every sample."""
    model: ModelConfig
    task: TaskConfig
    reward: RewardConfig = RewardConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    warm_start: WarmStartConfig = WarmStartConfig()
    eval: EvalConfig = EvalConfig()
    guard: GuardConfig = GuardConfig()
    promote: PromoteConfig = PromoteConfig()
    search: SearchConfig = SearchConfig()
    swe: SweConfig = SweConfig()
    verifier: VerifierConfig = VerifierConfig()
    teacher: TeacherConfig = TeacherConfig()
    moe: MoeConfig = MoeConfig()
    drift: DriftConfig = DriftConfig()
    sampler: SamplerConfig = SamplerConfig()
    vllm: VllmConfig = VllmConfig()
    learner: LearnerConfig = LearnerConfig()
    parallel: ParallelConfig = ParallelConfig()

    @property
    def parts(self) -> dict[str, FeatureSection]:
        return {name: table for name, table in self if isinstance(table, FeatureSection)}

    @property
    def has_advantages(self) -> bool:
        """Whether tokens are pushed up or down through the importance ratio. A teacher's other KLs go around it."""
        return self.algorithm.uses_reward or (self.algorithm.is_teacher_only and self.teacher.kl == "sampled")

    def flat(self) -> dict[str, Any]:
        """Every value under its dotted key, such as `train.lr`."""
        tables = self.model_dump(exclude={"seed"})
        return {"seed": self.seed} | {f"{name}.{key}": table[key] for name, table in tables.items() for key in table}

    @property
    def eval_sets(self) -> dict[str, str]:
        return {"heldout": self.task.eval} if isinstance(self.task.eval, str) else self.task.eval

    @property
    def target_set(self) -> str:
        """The eval set that training is meant to improve. Any others watch for regressions."""
        return "heldout" if "heldout" in self.eval_sets else next(iter(self.eval_sets), "heldout")

    def grader_of(self, eval_set: str) -> str:
        """Return the grader of an eval set, which is the training reward unless `eval.grader` names another."""
        return self._named_grader(eval_set) or self.reward.correctness

    def is_self_graded(self, eval_set: str) -> bool:
        """Return whether the user's training reward scores the set, for want of an `eval.grader`."""
        return ":" in self.reward.correctness and not self._named_grader(eval_set)

    def _named_grader(self, eval_set: str) -> str:
        grader = self.eval.grader
        return grader.get(eval_set, grader.get("default", "")) if isinstance(grader, dict) else grader


DEFAULTS = Recipe(model=ModelConfig(name="?"), task=TaskConfig(train="?")).flat()
