"""Every recipe key is declared here, with its type, default, description and markers.

The markers (see `markers.py`) say whether a key is a path, whether it may change on resume, when it is unused, and so
on. Those that apply to a whole section are on its field in `Recipe`, in `schema.py`. The rules about values that
conflict are in `validate.py`. The recipe reference is generated from this file, and a stored recipe.toml follows
its order.
"""

import math
import re
from collections import Counter
from functools import lru_cache
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_serializer,
    model_validator,
)

from whyrl.recipe.markers import BuiltinNames, PathKind, Trait, Unused, unused_if, unused_unless, unused_with

AlgorithmName = Literal["grpo", "dr-grpo", "dapo", "rloo", "gspo", "cispo", "clip-cov", "kl-cov", "distill", "sft"]
Correction = Literal["none", "token-truncate", "token-mask", "sequence-truncate", "sequence-mask"]
Connector = Literal["NixlConnector", "ExampleConnector"]
Gate = Literal["preflight", "items", "gain", "regression", "variance", "kl", "format", "truncation", "doctor"]
ENVIRONMENTS = ("math", "search", "swe")
VERIFIERS = "verifiers:"  # This begins the name of a task set of that library.
GYM = "reasoning-gym"  # This names the library's grader, and begins the names of its tasks.
VERIFIER, REWARD_MODEL = "verifier", "reward-model"  # These graders are models, and each has its own section.
GRADERS = ("math", "text", "env", GYM, VERIFIER, REWARD_MODEL)
COLOCATED_SHARE = 0.75  # the fraction of each GPU's memory that a colocated vLLM server takes by default

PATH, FUNCTION = PathKind.FILE_OR_NAME, PathKind.FUNCTION
RESUMABLE, FIXED, EVAL_METHOD, EVAL_OPTION = Trait.RESUMABLE, Trait.FIXED, Trait.EVAL_METHOD, Trait.EVAL_OPTION

# A key that is marked with one of these conditions is unused while it holds.
IS_SFT = Unused("the algorithm is `sft`", lambda recipe: recipe.algorithm.is_supervised)
SFT = IS_SFT.because("SFT has no rewards and no importance ratio")
SFT_NO_ROLLOUT = IS_SFT.because("SFT samples only to evaluate, and `[eval]` says how")
SFT_NO_SAMPLER = IS_SFT.because("SFT trains on no samples")
SFT_NO_VERIFIER = Unused(
    "the algorithm is `sft`, and no grader is `verifier`",
    lambda recipe: recipe.algorithm.is_supervised and VERIFIER not in recipe.graders,
    "SFT samples nothing to score",
)
SFT_NO_TEACHER = IS_SFT.because("SFT learns from its examples alone")
IS_DISTILL = Unused("the algorithm is `distill`", lambda recipe: recipe.algorithm.is_teacher_only)
DISTILL = IS_DISTILL.because("`distill` trains on no reward. Choose grpo, and keep the `[teacher]`")
NO_RATIO = Unused(
    "`distill` has a `teacher.kl` other than sampled",
    lambda recipe: not recipe.has_advantages,
    'under `distill`, only `teacher.kl = "sampled"` goes through the importance ratio',
)
ONE_UPDATE = Unused(
    "there is one update per rollout",
    lambda recipe: recipe.algorithm.updates * recipe.algorithm.epochs == 1,
    "with one update per rollout the importance ratio is always 1. Set `algorithm.updates` to 2 or more",
)
KL_COV, NO_CLIP = unused_if("algorithm.clip", "kl-cov"), unused_if("algorithm.clip", "none")
NOT_COV = unused_unless("algorithm.clip", "clip-cov", "kl-cov").because("only clip-cov and kl-cov read it")
NOT_CLIP_COV = unused_unless("algorithm.clip", "clip-cov").because("only clip-cov reads it")
NOT_KL_COV = unused_unless("algorithm.clip", "kl-cov").because("only kl-cov reads it")
NOT_MASKING = unused_unless("algorithm.correction", "token-mask", "sequence-mask")
NO_KL = unused_if("algorithm.kl_coef", 0)
KL_UNMEASURED = NO_KL.because("KL is measured only when `algorithm.kl_coef` is above 0")

NOT_VERIFIERS = Unused(
    "`task.env` is not `verifiers:NAME`",
    lambda recipe: not any(env.startswith(VERIFIERS) for env in recipe.environments),
)


def without_environment(name: str) -> Unused:
    return Unused(f"`task.env` is not {name}", lambda recipe: name not in recipe.environments)


IS_MATH = Unused("`task.env` is math", lambda recipe: not recipe.has_environment)
SINGLE_TURN = IS_MATH.because("`task.env` is math, which has one turn and no tools")
TURN_IS_EPISODE = IS_MATH.because("`task.env` is math, whose one turn is the episode")
NO_EVAL_SET = Unused("`task.eval` is not set", lambda recipe: not recipe.task.eval)
NO_MATH_GRADER = Unused(
    "no grader is `math`",
    lambda recipe: "math" not in recipe.graders,
    "it is the math grader's, and `reward.correctness` is not math",
)
NO_AUXILIARY = Unused(
    "there is no auxiliary reward and no environment",
    lambda recipe: not (recipe.reward.auxiliary or recipe.has_environment),
    "`reward.auxiliary` is empty",
)
GREEDY_EVAL = unused_if("eval.temperature", 0).because("evaluation is greedy. Set `eval.temperature` above 0")
NO_WARMUP = Unused("there is no warm-up", lambda recipe: not recipe.train.warmup)
OWN_REWARDS = Unused(
    "every source and eval set has its own grader", lambda recipe: recipe.reward.correctness not in recipe.graders
)
NO_REWARD_MODEL = Unused("no reward is `reward-model`", lambda recipe: REWARD_MODEL not in recipe.graders)
NO_CURRICULUM = unused_if("task.curriculum", "none")
NO_WARM_START, NO_DRIFT = unused_if("warm_start.data", ""), unused_if("drift.every", 0)
REMOTE_CORPUS = unused_if("search.retriever", "http").because("`search.retriever` is http, and the server has its own")
NOT_DENSE = unused_unless("search.retriever", "dense")
IN_CONTAINER = unused_unless("swe.sandbox", "bubblewrap").because("a task's image brings its repository and its Python")
LOCAL_VERIFIER = unused_if("verifier.url", "")
NO_ANALYSIS = unused_if("verifier.analysis_tokens", 0).because(
    "without an analysis, every repeat has the same score. Set `verifier.analysis_tokens`"
)
SERVED_TEACHER = unused_with("teacher.url").because("the server at `teacher.url` has its own")

LORA, NO_LORA = unused_with("model.lora_rank"), unused_if("model.lora_rank", 0)
FROZEN_ROUTER = LORA.because("under LoRA a router is frozen unless `model.lora_targets` names it")
ON_CPU = unused_if("model.device", "cpu").because("`model.device` is cpu, so everything is in host memory already")
NOT_LOCAL = unused_unless("sampler.engine", "local").because("it is the local engine's. Use the keys of `[vllm]`")
LOSSLESS = Unused("this sampler has the trainer's own arithmetic", lambda recipe: not recipe.sampler.may_be_lossy)
OWN_SERVERS = unused_with("vllm.urls").because("the servers of `vllm.urls` are yours to start")
NO_URLS = Unused("`vllm.urls` is not set", lambda recipe: not recipe.vllm.urls)
PREFILL_ONLY = NO_URLS.because("`vllm.urls` is not set. Set it, or `vllm.prefill_replicas`")
NO_PREFILL = unused_if("vllm.prefill_replicas", 0)


def taskset_name(env: str) -> str:
    """Return the NAME of `verifiers:NAME` or of `verifiers:folder/NAME.py`."""
    name = env.removeprefix(VERIFIERS)
    return PurePath(name).stem if name.endswith(".py") else name


def is_gym(data: object) -> bool:
    return isinstance(data, str) and data.startswith(f"{GYM}:")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)


class ModelConfig(Section):
    """This section names the model to train, and says how it is loaded."""

    name: Annotated[str, PATH, FIXED] = Field(min_length=1)
    """The model is a hub id, a folder, `builtin:moe` or `builtin:fixer`. A LoRA adapter is merged into its base."""
    revision: Annotated[str, FIXED, EVAL_OPTION] = "main"
    """The model is loaded from this hub branch, tag or commit."""
    lora_rank: Annotated[int, FIXED] = Field(0, ge=0)
    """A LoRA adapter of this rank is trained. With 0, every weight is trained."""
    lora_alpha: Annotated[float, FIXED, NO_LORA] = Field(32.0, gt=0)
    """The adapter's output is scaled by `lora_alpha / lora_rank`."""
    lora_targets: Annotated[list[str], FIXED, NO_LORA] = []
    """These modules are adapted. By default, every linear layer of the language model is, except the output head."""
    chat_template: Annotated[str, PathKind.TEMPLATE, EVAL_METHOD] = ""
    """This Jinja file replaces the tokenizer's template. With `none`, text prompts are passed as they are."""
    chat_template_kwargs: Annotated[dict[str, bool | int | str], EVAL_METHOD, Trait.MULTILINE] = {}
    """These variables are passed to the chat template, as in `{ enable_thinking = false }`."""
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], RESUMABLE, EVAL_OPTION] = "auto"
    """The model runs on this device. `auto` prefers CUDA, then MPS, then the CPU."""
    precision: Annotated[Literal["auto", "bf16", "fp32"], EVAL_METHOD] = "auto"
    """Arithmetic is in this dtype; `auto` means bf16 where it is native. Trained weights always have an fp32 master."""
    gradient_checkpointing: Annotated[bool, RESUMABLE] = False
    """Each layer is recomputed in the backward pass. This takes far less memory, and a third more arithmetic."""


class SourceConfig(Section):
    """This is one of several sources of training data. A key that it leaves out has the recipe's value."""

    data: Annotated[str, PATH] = Field(min_length=1)
    """The data is anything that `task.train` can name."""
    name: str | None = Field(None, pattern=r"^\w[\w.-]{0,63}$")
    """The source's metrics go under this name. By default it is that of the file, the dataset or the task."""
    weight: float | None = Field(None, ge=1e-6, le=1e9)
    """Prompts are drawn in proportion to the weights. The default is 1 or, if no source has a weight, the size."""
    reward: Annotated[str | None, FUNCTION] = Field(None, min_length=1)
    """This replaces `reward.correctness`."""
    env: Annotated[str | None, FUNCTION] = Field(None, min_length=1)
    """This replaces `task.env`."""
    prompt_template: str | None = None
    """This replaces `task.prompt_template`."""
    prompt_column: str | None = None
    """This replaces `task.prompt_column`."""
    answer_column: str | None = None
    """This replaces `task.answer_column`."""
    system_prompt: str | None = None
    """This replaces `task.system_prompt`."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_own_tasks(cls, table: Any) -> Any:
        if isinstance(table, dict) and str(table.get("env")).startswith(VERIFIERS):
            return {"data": VERIFIERS + taskset_name(table["env"])} | table
        return table

    @model_serializer
    def given_keys(self) -> dict[str, Any]:
        return {key: value for key, value in self if value is not None}  # TOML has no null.

    @property
    def label(self) -> str:
        """Return the name, which by default does not depend on where a file lies."""
        return self.name or _default_label(self.data)

    @property
    def folder_label(self) -> str:
        """Return the name that tells this source from another whose file has the same name."""
        folder = PurePath(self.data.partition(":")[0]).parent.name
        return as_source_name(folder) if folder and not self.name else self.label


@lru_cache(maxsize=1024)  # Every look-up of a source reads the names of all.
def _default_label(data: str) -> str:
    parts = data.split(":")
    stem = parts[1] if parts[0] in (GYM, "builtin", "verifiers") and parts[1:] else PurePath(parts[0]).name
    return as_source_name(re.sub(r"(\.[A-Za-z]+)+$", "", stem))


def as_source_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)[:64] or "data"


def source_names(sources: list[SourceConfig]) -> list[str]:
    """Return each source's name. Files of the same name take those of their folders, if these all differ."""
    labels = [each.label for each in sources]
    counts = Counter(labels)
    names = [each.folder_label if counts[label] > 1 else label for each, label in zip(sources, labels, strict=True)]
    return names if len(set(names)) == len(names) else labels


SOURCE_TASK_KEYS = [key for key in SourceConfig.model_fields if key not in ("data", "name", "weight", "reward")]

Sources = Annotated[
    list[Annotated[SourceConfig, BeforeValidator(lambda each: {"data": each} if isinstance(each, str) else each)]],
    Field(min_length=1, max_length=256),
    Tag("sources"),
]
TrainingData = Annotated[
    Annotated[str, Field(min_length=1), Tag("one")] | Sources,
    Discriminator(lambda value: "sources" if isinstance(value, list) else "one"),
]


class TaskConfig(Section):
    """This section names the data and the environment."""

    env: Annotated[str, FUNCTION, BuiltinNames(ENVIRONMENTS), EVAL_METHOD] = "math"
    """The environment is `math` (any single-turn task), `search`, `swe`, `verifiers:NAME`, or your own as
    `file.py:name`. That is a class in whyrl's or TRL's protocol, or a function that uses the `openai` client."""
    env_config: Annotated[dict[str, Any], EVAL_METHOD, Trait.PROGRAM, Trait.SECRET, Trait.MULTILINE, NOT_VERIFIERS] = {}
    """These settings go to a verifiers environment, as the `[env]` table of that library's own configs does."""
    host_tools: Annotated[bool, EVAL_METHOD, Trait.PROGRAM, NOT_VERIFIERS] = False
    """A verifiers task set's tool servers may run outside the sandbox. Allow it only if none runs a model's code."""
    train: Annotated[TrainingData, PATH]
    """The training data is a JSONL, JSON, CSV, Parquet, Arrow or .xlsx file, a hub dataset written as
    `owner/name[:config][:split]`, `reasoning-gym:NAME[:KEY=VALUE,...]`, or `builtin:sums`. It may also be a list of
    sources, as in `[{ data = "maths.jsonl", weight = 3 }, { data = "code.jsonl", reward = "tests.py:run" }]`."""
    eval: Annotated[str | dict[str, str], PATH] = {}
    """The held-out data is either one set, which is named `heldout`, or a table of named sets."""
    extract: Annotated[Literal["auto", "boxed"], EVAL_METHOD, NO_MATH_GRADER] = "auto"
    """With `boxed`, the math grader reads only a boxed answer. `auto` reads a marked answer, or the last number."""
    system_prompt: Annotated[str, EVAL_METHOD, Trait.MULTILINE] = ""
    """This text is put before every prompt that has no system message of its own."""
    prompt_column: Annotated[str, EVAL_METHOD] = ""
    """This column holds the prompts. By default, the usual column names are tried."""
    prompt_template: Annotated[str, EVAL_METHOD, Trait.MULTILINE] = ""
    """This template builds each prompt from the columns that it names in braces, as in `{context} {question}`."""
    answer_column: Annotated[str, EVAL_METHOD] = ""
    """This column holds the reference answers. By default, the usual column names are tried."""
    max_prompt_tokens: int = Field(0, ge=0)
    """Training rows whose prompt has more tokens than this are left out. With 0, none is."""
    curriculum: Annotated[Literal["none", "pass-rate"], SFT, DISTILL] = "none"
    """With `pass-rate`, a problem is skipped more often the nearer its measured pass rate is to 0 or to 1."""
    curriculum_floor: Annotated[float, SFT, DISTILL, NO_CURRICULUM] = Field(0.1, ge=0.01, le=1)
    """A problem that is always or never solved is still taken in this fraction of the epochs."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_own_tasks(cls, table: Any) -> Any:
        if isinstance(table, dict) and str(table.get("env")).startswith(VERIFIERS):
            return {"train": VERIFIERS + taskset_name(table["env"])} | table
        return table

    @property
    def multi_turn(self) -> bool:
        return self.env != "math"


class RewardConfig(Section):
    """This section says how episodes are scored."""

    correctness: Annotated[str, FUNCTION, BuiltinNames(GRADERS), EVAL_METHOD, OWN_REWARDS] = "math"
    """The main reward is `math`, `text`, a function with TRL's or verl's signature as `file.py:name`, or `env`. That is
    the environment's own reward, and the default if there is an environment. `verifier` and `reward-model` need no
    reference answer, and `reasoning-gym` is the default for that library's tasks. Evaluation uses this reward alone,
    unless `eval.grader` is set."""
    auxiliary: Annotated[list[str], FUNCTION, SFT, DISTILL] = []
    """These functions give further rewards. Write each as `file.py:name`, or `reward-model`."""
    weights: Annotated[dict[str, float], SFT, DISTILL, NO_AUXILIARY] = {}
    """This table weights rewards by name. By default an auxiliary reward has 1, and an environment's behaviour 0."""
    combine: Annotated[Literal["gate", "sum"], SFT, DISTILL, NO_AUXILIARY] = "gate"
    """With `gate`, auxiliary rewards count only as far as the answer is correct. With `sum`, they always count."""
    normalize: Annotated[bool, SFT, DISTILL] = False
    """Each component is normalised within its group before it is weighted, and the sum over the batch, as in GDPO."""
    timeout: Annotated[float, EVAL_METHOD, NO_MATH_GRADER] = Field(5.0, gt=0)
    """The math grader may spend this many seconds on one answer."""
    function_timeout: Annotated[float, RESUMABLE, EVAL_METHOD] = Field(300.0, ge=0)
    """Your reward function has this many seconds per 64 completions, and your environment per call. 0 is no limit."""


class AlgorithmConfig(Section):
    """This section defines the advantages and the loss."""

    name: AlgorithmName = "grpo"
    """The name selects a preset for the keys below. Any key that you set overrides the preset."""
    baseline: Annotated[Literal["group-std", "group-mean", "leave-one-out"], SFT, DISTILL] = "group-std"
    """`group-mean` subtracts the group's mean reward, and `group-std` also divides by its standard deviation.
    `leave-one-out` subtracts the mean of the group's other episodes."""
    ratio: Annotated[Literal["token", "sequence"], SFT, NO_RATIO] = "token"
    """The importance ratio is taken per token, or per `sequence` as the geometric mean over an episode's tokens."""
    clip: Annotated[Literal["ppo", "cispo", "clip-cov", "kl-cov", "none"], SFT, NO_RATIO] = "ppo"
    """This method keeps the update near the policy that sampled the rollout."""
    reduction: Literal["sequence-mean", "token-mean", "constant"] = "sequence-mean"
    """The loss weights episodes equally, weights tokens equally, or is divided by episodes × `rollout.max_tokens`."""
    sampling: Annotated[Literal["plain", "dynamic"], SFT, DISTILL] = "plain"
    """`dynamic` replaces groups that are all right or all wrong with fresh prompts."""
    updates: Annotated[int, SFT] = Field(1, ge=1)
    """One pass over a rollout takes this many optimizer steps, each on its own minibatch of whole groups."""
    epochs: Annotated[int, SFT] = Field(1, ge=1)
    """Each rollout is trained on this many times."""
    clip_low: Annotated[float, SFT, NO_RATIO, ONE_UPDATE, KL_COV, NO_CLIP] = Field(0.2, ge=0, le=1)
    """The ratio is clipped below `1 - clip_low`."""
    clip_high: Annotated[float, SFT, NO_RATIO, ONE_UPDATE, KL_COV, NO_CLIP] = Field(0.2, ge=0)
    """The ratio is clipped above `1 + clip_high`."""
    cov_fraction: Annotated[float, SFT, NO_RATIO, NOT_COV] = Field(2e-4, gt=0, le=1)
    """Clip-Cov drops, and KL-Cov penalises, this fraction of an update's tokens, and at least one token."""
    cov_low: Annotated[float, SFT, NO_RATIO, NOT_CLIP_COV] = 1.0
    """Clip-Cov draws among tokens whose covariance is above this."""
    cov_high: Annotated[float, SFT, NO_RATIO, NOT_CLIP_COV] = 5.0
    """Clip-Cov draws among tokens whose covariance is below this."""
    cov_coef: Annotated[float, SFT, NO_RATIO, NOT_KL_COV] = Field(1.0, gt=0)
    """KL-Cov's penalty has this weight."""
    sampling_rounds: Annotated[int, SFT, unused_unless("algorithm.sampling", "dynamic")] = Field(4, ge=2)
    """Dynamic sampling draws at most this many batches of prompts per step."""
    overlong_buffer: Annotated[int, SFT, DISTILL] = Field(0, ge=0)
    """The reward falls linearly over this many tokens before `rollout.max_tokens`. With 0, there is no penalty."""
    overlong_penalty: Annotated[float, SFT, unused_if("algorithm.overlong_buffer", 0)] = Field(1.0, gt=0)
    """An episode that reaches the end of the overlong buffer loses this much reward."""
    mask_truncated: Annotated[bool, SFT] = False
    """Truncated episodes are left out of the loss. They still count in their group's baseline."""
    entropy_coef: Annotated[float, SFT] = Field(0.0, ge=0)
    """The entropy bonus has this weight."""
    kl_coef: Annotated[float, SFT] = Field(0.0, ge=0)
    """The KL to the reference has this weight. The reference is the policy at the start of RL."""
    kl_estimator: Annotated[Literal["k1", "k2", "k3", "k3-corrected"], SFT, NO_KL] = "k3-corrected"
    """`k3-corrected` is k3 times the importance ratio. With `kl_in = "reward"` the default is `k1`."""
    kl_in: Annotated[Literal["loss", "reward"], SFT, NO_KL] = "loss"
    """The KL is added to the loss, or each episode's summed KL is subtracted from its reward."""
    correction: Annotated[Correction, SFT, NO_RATIO] = "none"
    """A correction weights the policy term by trainer over sampler probability, and caps or zeroes large weights."""
    correction_cap: Annotated[float, SFT, NO_RATIO, unused_if("algorithm.correction", "none")] = Field(2.0, ge=1)
    """No correction weight is larger than this."""
    correction_floor: Annotated[float, SFT, NO_RATIO, NOT_MASKING] = Field(0.0, ge=0, le=1)
    """The masking corrections also zero weights below this."""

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
    """This section says what is generated in each step."""

    prompts: int = Field(8, ge=1)
    """Each step takes this many prompts or, under `sft`, examples."""
    group_size: Annotated[int, SFT_NO_ROLLOUT] = Field(8, ge=1)
    """This many completions are sampled per prompt."""
    max_tokens: Annotated[int, EVAL_METHOD] = Field(512, ge=1)
    """The model may write at most this many tokens in an episode, over all its turns."""
    temperature: Annotated[float, SFT_NO_ROLLOUT] = Field(1.0, gt=0)
    """Sampling and the trainer's log-probs use this temperature. The model's own generation settings are ignored."""
    top_p: Annotated[float, SFT_NO_ROLLOUT] = Field(1.0, gt=0, le=1)
    """Sampling keeps the fewest tokens that hold this much probability, and the trainer renormalises over them."""
    top_k: Annotated[int, SFT_NO_ROLLOUT] = Field(0, ge=0, lt=2**31)
    """Sampling keeps at most this many tokens, before `top_p` is applied. 0 is no limit."""
    stop: Annotated[list[str], EVAL_METHOD, Trait.MULTILINE] = Field([], max_length=64)
    """A turn ends with the token that completes one of these strings. The string stays, and is trained on."""
    concurrency: Annotated[int, RESUMABLE, EVAL_METHOD] = Field(128, ge=1)
    """At most this many episodes are generated at once. The sampler's KV cache grows with it."""
    max_turns: Annotated[int, EVAL_METHOD, SINGLE_TURN] = Field(4, ge=1)
    """The model takes at most this many turns in an episode."""
    max_context: Annotated[int, EVAL_METHOD, SINGLE_TURN] = Field(0, ge=0)
    """An episode has at most this many tokens, with its prompt and tool output. 0 means the model's context length."""
    tool_timeout: Annotated[float, EVAL_METHOD, SINGLE_TURN] = Field(60.0, gt=0)
    """After this many seconds, the model is informed that its tool call gave no result."""
    max_tool_chars: Annotated[int, EVAL_METHOD, SINGLE_TURN] = Field(4000, ge=20)
    """A tool result with more characters than this has its middle removed."""
    tool_concurrency: Annotated[int, RESUMABLE, EVAL_METHOD, SINGLE_TURN] = Field(16, ge=1)
    """At most this many environments run at once."""


class TrainConfig(Section):
    """This section sets the length of the run, the optimizer, checkpoints and logging."""

    steps: Annotated[int, RESUMABLE, unused_with("train.epochs")] = Field(100, ge=1)
    """The run trains on this many rollouts or, under `sft`, batches of `rollout.prompts` examples."""
    epochs: Annotated[float, RESUMABLE] = Field(0.0, ge=0, le=1e6)
    """The run takes enough steps for this many passes over the training rows. Its `recipe.toml` holds those steps."""
    lr: float = Field(1e-6, gt=0)
    """This is AdamW's peak learning rate."""
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    """The learning rate follows this schedule after the warm-up. `cosine` and `linear` decay until the run's end."""
    min_lr_ratio: Annotated[float, unused_if("train.schedule", "constant")] = Field(0.0, ge=0, le=1)
    """The learning rate decays towards this fraction of `lr`."""
    warmup_steps: int = Field(0, ge=0)
    """The learning rate rises linearly over this many steps."""
    warmup_ratio: Annotated[float, unused_with("train.warmup_steps")] = Field(0.0, ge=0, le=1)
    """The warm-up takes this fraction of the run's steps, rounded up."""
    warmup_from_zero: Annotated[bool, NO_WARMUP] = False
    """The first step has a rate of 0, as in transformers and verl. By default the warm-up is one step ahead of that."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's mean of the gradient decays by this factor in each optimizer step."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """AdamW's mean of the squared gradient decays by this factor in each optimizer step."""
    adam_epsilon: float = Field(1e-8, ge=1e-30)
    """AdamW adds this to the denominator of its update."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW applies this weight decay, to matrices only."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The gradient is clipped to this norm."""
    micro_batch_tokens: Annotated[int, RESUMABLE] = Field(2048, ge=1)
    """One forward pass takes this many tokens. It trades memory for speed, and does not change the gradient."""
    checkpoint_every: Annotated[int, RESUMABLE] = Field(50, ge=1)
    """A checkpoint is saved every this many steps, and always at the last step."""
    keep_checkpoints: Annotated[int, RESUMABLE] = Field(2, ge=1)
    """This many checkpoints are kept, plus a warm start's. An old one is deleted only once a newer one is on disk."""
    log_to: Annotated[list[Literal["tensorboard", "wandb"]], RESUMABLE] = []
    """Metrics go to these trackers as well as to `metrics.jsonl`."""

    @property
    def warmup(self) -> int:
        """Return the number of steps in the warm-up."""
        return self.warmup_steps or math.ceil(self.steps * self.warmup_ratio)


class WarmStartConfig(Section):
    """This section adds SFT before RL."""

    data: Annotated[str, PATH, IS_SFT.because("the run itself is SFT. Put the examples in `task.train`")] = ""
    """Each of these examples has `messages`, or a prompt and a `completion`. Without data there is no warm start."""
    steps: Annotated[int, NO_WARM_START] = Field(50, ge=1)
    """The warm start takes this many optimizer steps."""
    batch_size: Annotated[int, NO_WARM_START] = Field(16, ge=1)
    """Each step takes this many examples."""
    lr: Annotated[float, NO_WARM_START] = Field(2e-5, gt=0)
    """The learning rate stays at this value."""


class EvalConfig(Section):
    """This section says how the held-out sets are scored."""

    grader: Annotated[str | dict[str, str], FUNCTION, BuiltinNames(GRADERS), EVAL_OPTION, NO_EVAL_SET] = ""
    """This grader scores the held-out sets in place of `reward.correctness`. It takes the same values but `env`.
    In a table of graders by set name, `default` applies to the sets that are not listed."""
    every: Annotated[int, NO_EVAL_SET] = Field(0, ge=0)
    """The model is evaluated every this many steps. With 0, it is evaluated only before and after training."""
    samples: Annotated[int, EVAL_METHOD] = Field(1, ge=1)
    """This many completions are sampled per item."""
    temperature: Annotated[float, EVAL_METHOD] = Field(0.0, ge=0)
    """Evaluation samples at this temperature. 0 decodes greedily."""
    top_p: Annotated[float, EVAL_METHOD, GREEDY_EVAL] = Field(1.0, gt=0, le=1)
    """Evaluation samples from the fewest tokens that hold this much probability."""
    top_k: Annotated[int, EVAL_METHOD, GREEDY_EVAL] = Field(0, ge=0, lt=2**31)
    """Evaluation samples from at most this many tokens. 0 is no limit."""
    limit: Annotated[int, EVAL_OPTION] = Field(0, ge=0)  # not EVAL_METHOD: it belongs to the run's own sets
    """Only this many items from the start of each set are used. 0 means all of them."""

    def is_due(self, step: int) -> bool:
        return self.every > 0 and step % self.every == 0


class GuardConfig(Section):
    """This section says what happens when the doctor finds the run broken."""

    mode: Literal["off", "warn", "stop", "recover"] = "warn"
    """`warn` keeps training, `stop` halts the run, and `recover` rolls it back and changes a setting."""
    max_recoveries: Annotated[int, unused_unless("guard.mode", "recover")] = Field(3, ge=1)
    """After this many rollbacks, `recover` halts like `stop`."""
    checkpoint_every: int = Field(5, ge=0)
    """The guard saves its own checkpoints at this interval in steps, which doubles as the run grows. 0 saves none."""


class PromoteConfig(Section):
    """This section sets the thresholds of `whyrl promote`."""

    min_items: int = Field(500, ge=1)
    """At least this many items of the target set must be scored both before and after training."""
    min_gain: float = Field(0.0, ge=0)
    """The target set must gain at least this much. The gain's interval must also lie above 0."""
    max_regression: float = Field(0.02, ge=0)
    """No other eval set may fall by more than this."""
    max_zero_variance: float = Field(0.95, ge=0, le=1)
    """Over the last steps, at most this fraction of groups may have zero reward variance."""
    max_kl: Annotated[float, KL_UNMEASURED] = Field(0.5, gt=0)
    """Over the last steps, the KL to the reference may be at most this many nats per token."""
    max_format_errors: float = Field(0.05, ge=0, le=1)
    """At most this fraction of the target set's final samples may be unscored, or finish with no answer."""
    max_truncated: float = Field(0.1, ge=0, le=1)
    """At most this fraction of the target set's final samples may be truncated."""
    skip: list[Gate] = []
    """These gates do not count."""


class SearchConfig(Section):
    """This section sets the corpus and the retriever of the `search` environment."""

    corpus: Annotated[str, PATH, REMOTE_CORPUS] = ""
    """The passages come from a JSONL, JSON, CSV, Parquet or text file, a folder of those, or `builtin:facts`."""
    retriever: Literal["bm25", "dense", "http"] = "bm25"
    """Passages are found by their words, by E5 embeddings, or by a server that speaks Search-R1's protocol."""
    encoder: Annotated[str, PATH, NOT_DENSE] = Field("intfloat/e5-small-v2", min_length=1)
    """The `dense` retriever uses this E5 model, which is a hub id or a folder."""
    url: Annotated[str, RESUMABLE, Trait.SECRET, unused_unless("search.retriever", "http")] = ""
    """The `http` retriever calls this endpoint, such as `http://127.0.0.1:8000/retrieve`."""
    top_k: int = Field(3, ge=1, le=100)
    """A search shows at most this many passages."""
    metric: Literal["exact-match", "f1"] = "exact-match"
    """This metric scores the answer. `f1` gives partial credit to an answer that has most of its words right."""


class SweConfig(Section):
    """This section sets the repositories and the sandbox of the `swe` environment."""

    sandbox: Literal["bubblewrap", "docker", "podman"] = "bubblewrap"
    """With `docker` or `podman`, each task runs in the image that its `image` column names, or else in SWE-bench's."""
    repos: Annotated[str, PATH, RESUMABLE, Trait.PROGRAM, IN_CONTAINER] = ""
    """This folder holds the git clones, each named `owner__name`, `owner/name` or `name`."""
    python: Annotated[str, PATH, RESUMABLE, Trait.PROGRAM, IN_CONTAINER] = ""
    """This Python has the repositories' dependencies. By default it is the one that runs whyrl."""
    partial_credit: float = Field(0.5, ge=0, lt=1)
    """In training, a partial fix that breaks nothing gets this times the fraction of FAIL_TO_PASS tests that pass."""
    test_timeout: float = Field(600.0, gt=0)
    """One run of the hidden tests may take this many seconds. The agent's own commands have `rollout.tool_timeout`."""
    memory_mb: int = Field(2048, ge=64)
    """The processes of a sandbox may use this many MB of memory together."""
    disk_mb: int = Field(1024, ge=1)
    """A sandbox's files, the repository among them, may take this many MB. They are kept in memory."""
    processes: int = Field(128, ge=8)
    """A sandbox may have this many processes and threads."""
    prepare: Annotated[bool, RESUMABLE] = True
    """Before training, pull every image, run every reference fix, and drop the tasks that cannot grade a patch."""
    min_usable: Annotated[float, RESUMABLE, unused_if("swe.prepare", False)] = Field(0.5, ge=0, le=1)
    """A run is refused unless this fraction of the training set, and of each held-out set, is usable."""
    pull_timeout: Annotated[float, RESUMABLE, unused_if("swe.sandbox", "bubblewrap")] = Field(1800.0, gt=0)
    """One try to pull an image may take this many seconds."""


class VerifierConfig(Section):
    """This section adds a language model that scores episodes."""

    name: Annotated[str, EVAL_OPTION, PATH] = ""
    """The verifier is a hub id or a folder or, with `url`, the name under which the server offers the model."""
    revision: Annotated[str, EVAL_OPTION, unused_with("verifier.url").because("the server chooses its own weights")] = (
        "main"
    )
    """The verifier is loaded from this hub branch, tag or commit."""
    url: Annotated[str, EVAL_OPTION, RESUMABLE] = ""
    """This OpenAI-compatible server runs the verifier, as in `http://localhost:8000/v1`. By default whyrl loads it."""
    api_key_env: Annotated[str, EVAL_OPTION, RESUMABLE, Trait.PROGRAM, LOCAL_VERIFIER] = ""
    """The environment variable of this name holds the server's key. By default no key is sent."""
    prefill: Annotated[bool, EVAL_OPTION, LOCAL_VERIFIER] = False
    """whyrl writes the score tag, as it does locally. The server must take `continue_final_message`, as vLLM does."""
    criteria: Annotated[list[str], EVAL_OPTION, Trait.MULTILINE] = Field(
        ["The agent solves the task correctly."], min_length=1, max_length=20
    )
    """These statements are true of a good episode. Each is scored separately, and the scores are averaged."""
    rubric_column: Annotated[str, EVAL_OPTION] = ""
    """This column holds each row's own criteria, which replace `criteria` in the rows that have any."""
    per: Annotated[Literal["episode", "turn"], TURN_IS_EPISODE] = "episode"
    """`episode` scores the whole transcript once. `turn` scores it as it stood after each turn."""
    analysis_tokens: Annotated[int, EVAL_OPTION] = Field(0, ge=0)
    """The verifier may write this many tokens of analysis before its score. With 0, it scores at once."""
    repeats: Annotated[int, EVAL_OPTION, NO_ANALYSIS] = Field(1, ge=1, le=64)
    """This many analyses are sampled per criterion, and their scores are averaged."""
    weight: Annotated[float, DISTILL] = Field(0.0, ge=0)
    """The score, from 0 to 1, times this weight is added to the reward. With 0, the score is only logged."""
    discount: Annotated[float, unused_if("verifier.weight", 0), unused_unless("verifier.per", "turn")] = Field(
        1.0, ge=0, le=1
    )
    """A turn is credited with its own change in score, and with each later change times this per turn between them."""
    trial_prompts: Annotated[int, unused_if("verifier.weight", 0)] = Field(0, ge=0)
    """Before step 1 the verifier must beat chance on this many prompts. 0 means 32, or 64 if few groups are mixed."""
    trial_set: Annotated[str, unused_if("verifier.weight", 0)] = ""
    """That trial takes its prompts from this set of `task.eval`, such as an easier one, and not the training data."""
    max_chars: Annotated[int, EVAL_OPTION] = Field(24_000, ge=1000)
    """In a transcript with more characters than this, the longest messages have their middle removed."""
    concurrency: Annotated[int, EVAL_OPTION, RESUMABLE, LOCAL_VERIFIER] = Field(16, ge=1, le=1024)
    """At most this many requests are sent to the server at once."""
    timeout: Annotated[float, EVAL_OPTION, RESUMABLE, LOCAL_VERIFIER] = Field(120.0, gt=0, le=86_400)
    """The server has this many seconds to reply."""


class RewardModelConfig(Section):
    """This section names the sequence-classification model that gives the reward `reward-model`."""

    name: Annotated[str, PATH] = ""
    """The reward model is a hub id or a folder."""
    revision: str = "main"
    """The reward model is loaded from this hub branch, tag or commit."""
    label: str = ""
    """The reward is this label's probability. A model with one output needs no label, and its logit is the reward."""
    input: Literal["conversation", "pair", "completion"] = "conversation"
    """The model reads the prompt and the completion in its chat template, as a pair of texts, or the latter alone."""


class TeacherConfig(Section):
    """This section adds on-policy distillation."""

    name: Annotated[str, PATH] = ""
    """The teacher is a hub id or a folder. Under `distill` it is the only signal; otherwise it adds to the reward's."""
    revision: str = "main"
    """The teacher is loaded from this hub branch, tag or commit."""
    url: Annotated[str, RESUMABLE] = ""
    """This vLLM server, on loopback or a private network, runs the teacher. By default whyrl loads it."""
    kl: Literal["sampled", "top-k", "full"] = "full"
    """The reverse KL is taken over the sampled token, the teacher's likeliest tokens, or the whole vocabulary."""
    top_k: Annotated[int, unused_unless("teacher.kl", "top-k")] = Field(32, ge=1)
    """The KL is taken over this many of the teacher's likeliest tokens. All the others count as one more token."""
    coef: float = Field(1.0, gt=0)
    """The KL has this weight, relative to the task's advantage."""
    precision: Annotated[Literal["auto", "bf16", "fp32"], SERVED_TEACHER] = "auto"
    """The teacher runs in this dtype. `auto` means the student's."""
    stands_in_for: Annotated[str, PATH] = ""
    """`name` is a proxy for this larger teacher. `whyrl check` compares the two; training never loads this one."""


class MoeConfig(Section):
    """This section says how the routers of a mixture of experts are trained."""

    freeze_router: Annotated[bool, FROZEN_ROUTER] = False
    """The routers' weights are not trained. Routes can still change, since the routers' inputs do."""
    jitter: float = Field(0.0, ge=0, le=1)
    """The trainer multiplies each router's input by noise between `1 - jitter` and `1 + jitter`."""
    balance_coef: float = Field(0.0, ge=0)
    """The load-balancing loss has this weight. That loss is 1 when the experts are used evenly."""
    replay: Annotated[bool, IS_SFT.because("SFT samples nothing, so there are no routes to replay")] = False
    """The trainer uses the experts that the sampler chose. The gate still gets its gradient."""


class DriftConfig(Section):
    """This section measures how far the policy has moved, since the start of RL, on text unrelated to its task."""

    every: int = Field(0, ge=0)
    """`drift/kl` and `drift/residual` are measured every this many steps. With 0, they are never measured."""
    data: Annotated[str, PATH, NO_DRIFT] = ""
    """This file holds neutral text, as paragraphs or as rows with a `text` column. By default built-in text is used."""
    tokens: Annotated[int, NO_DRIFT] = Field(64, ge=16, le=4096)
    """A measurement is one forward pass over this many tokens of the text. Raise it on a GPU."""


class SamplerConfig(Section):
    """This section says what generates the rollouts, and how far ahead of training."""

    engine: Literal["local", "vllm"] = "local"
    """`local` samples in the trainer's own process. `vllm` takes its settings from `[vllm]`."""
    max_staleness: Annotated[int, SFT_NO_SAMPLER] = Field(0, ge=0, le=16)
    """Above 0, rollouts are sampled while earlier ones are trained on, by weights that are at most this many steps old.
    `algorithm.correction` then defaults to `token-truncate`."""
    device: Annotated[str, RESUMABLE, SFT_NO_SAMPLER, NOT_LOCAL] = Field("", pattern=r"^(|cpu|mps|cuda(:\d+)?)$")
    """The local engine keeps a copy of the weights on this device, such as `cuda:1`. The default is the trainer's."""
    quantization: Annotated[Literal["none", "fp8", "int8", "int4"], SFT_NO_SAMPLER, NOT_LOCAL] = "none"
    """torchao quantises the local engine's weights to this format. Evaluation stays unquantised."""
    max_kl: Annotated[float, SFT_NO_SAMPLER, LOSSLESS] = Field(0.05, gt=0)
    """The run is refused unless the sampler starts within this many nats per token of the trainer."""

    @property
    def may_be_lossy(self) -> bool:
        """Return whether the sampler's arithmetic may differ from the trainer's. A server's settings are unknown."""
        return self.engine != "local" or self.quantization != "none"

    @property
    def has_own_weights(self) -> bool:
        return self.may_be_lossy or bool(self.max_staleness or self.device)


class VllmConfig(Section):
    """This section sets up the vLLM servers that generate the rollouts."""

    urls: list[str] = Field([], max_length=256)
    """You run these servers, on loopback or a private network, as `http://10.0.0.2:8000`. If empty, whyrl does."""
    prefill_urls: Annotated[list[str], PREFILL_ONLY] = Field([], max_length=256)
    """These servers of yours only prefill prompts, and pass their KV cache to those of `urls`."""
    replicas: Annotated[int, OWN_SERVERS] = Field(0, ge=0, le=64)
    """whyrl starts this many servers. 0 means as many as there are GPUs for."""
    prefill_replicas: Annotated[int, OWN_SERVERS] = Field(0, ge=0, le=64)
    """whyrl starts this many more servers, which only prefill prompts."""
    connector: Annotated[Connector, OWN_SERVERS, NO_PREFILL] = "NixlConnector"
    """Prefill servers send their KV cache this way. `ExampleConnector` uses files: it is slow, but needs no GPU."""
    tensor_parallel: Annotated[int, OWN_SERVERS] = Field(1, ge=1, le=64)
    """Each server that whyrl starts takes this many GPUs."""
    colocate: Annotated[bool, OWN_SERVERS] = False
    """The servers use the trainer's GPUs, and sleep while it trains. Otherwise they take the other GPUs."""
    python: Annotated[str, PATH, Trait.PROGRAM, OWN_SERVERS] = ""
    """This Python has vLLM installed. By default it is the trainer's."""
    args: Annotated[list[str], Trait.PROGRAM, Trait.SECRET, Trait.MULTILINE, OWN_SERVERS] = []
    """These arguments are added to `vllm serve`, as in `["--quantization", "fp8"]`."""
    ipc: Annotated[bool, OWN_SERVERS, unused_if("vllm.colocate", False)] = True
    """Colocated servers read full weights straight from the trainer's GPU memory. If false, those go by disk."""
    transfer: Annotated[Literal["disk", "nccl"], LORA.because("an adapter always goes by disk")] = "disk"
    """Weights reach servers on other GPUs this way. With `disk`, they must see the run's folder under the same path."""
    timeout: float = Field(1800.0, gt=0, le=1e6)
    """A server has this many seconds to start, to load weights, or to answer one request."""


class LearnerConfig(Section):
    """This section helps the trained model to fit a GPU, or to run faster on it."""

    quantization: Annotated[Literal["none", "nf4"], FIXED] = "none"
    """`nf4` is QLoRA: bitsandbytes keeps the frozen linear layers in 4 bits."""
    optimizer: Annotated[Literal["adamw", "adamw-8bit"], FIXED] = "adamw"
    """With `adamw-8bit`, bitsandbytes keeps Adam's moments in 2 bytes per weight instead of 8."""
    offload: Annotated[bool, RESUMABLE, ON_CPU] = False
    """Master weights, Adam's moments and the reference stay in host memory, and come to the GPU once per update."""
    fp8: bool = False
    """torchao runs the decoder's linear layers in FP8. A CPU emulates it."""


class ParallelConfig(Section):
    """This section shards training over several devices."""

    devices: int = Field(1, ge=1, le=64)
    """The model is sharded over this many local devices, with a process for each. Under torchrun, leave it at 1."""
    timeout: float = Field(1800.0, gt=0, le=1e6)
    """The job ends if one rank waits this many seconds for another. Waiting for graders and tools has no limit."""
