"""Every recipe key, with its type, default and meaning. The recipe reference is generated from this file."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from whyrl.errors import did_you_mean
from whyrl.recipe.parts.drift import Drift
from whyrl.recipe.parts.learner import Learner
from whyrl.recipe.parts.moe import Moe
from whyrl.recipe.parts.parallel import Parallel
from whyrl.recipe.parts.sampler import Sampler
from whyrl.recipe.parts.search import Search
from whyrl.recipe.parts.swe import Swe
from whyrl.recipe.parts.teacher import Teacher
from whyrl.recipe.parts.verifier import Verifier
from whyrl.recipe.parts.vllm import Vllm
from whyrl.recipe.table import Part, Table

AlgorithmName = Literal["grpo", "dr-grpo", "dapo", "rloo", "gspo", "cispo", "clip-cov", "kl-cov", "distill", "sft"]
ENVIRONMENTS = ("math", "search", "swe")
GRADERS = ("math", "text", "env")


class Model(Table):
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


class Task(Table):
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


class Reward(Table):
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


class Algorithm(Table):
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


class Rollout(Table):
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


class Train(Table):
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


class WarmStart(Table):
    data: str = ""
    """Examples for SFT before RL: `messages`, or a prompt and a `completion`. Empty: no warm start."""
    steps: int = Field(50, ge=1)
    """Optimizer steps."""
    batch_size: int = Field(16, ge=1)
    """Examples a step."""
    lr: float = Field(2e-5, gt=0)
    """A constant learning rate."""


class Eval(Part):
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


class Guard(Table):
    mode: Literal["off", "warn", "stop", "recover"] = "warn"
    """When the run is broken, `warn` trains on, `stop` halts it, and `recover` rolls back and changes a setting."""
    max_recoveries: int = Field(3, ge=1)
    """After this many rollbacks, `recover` halts like `stop`."""
    checkpoint_every: int = Field(5, ge=0)
    """Steps between the guard's own checkpoints at first. The interval doubles as the run grows. 0: none."""


Gate = Literal["preflight", "items", "gain", "regression", "variance", "kl", "format", "truncation", "doctor"]


class Promote(Table):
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


class Recipe(Table):
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the order of prompts and every sample."""
    model: Model
    task: Task
    reward: Reward = Reward()
    algorithm: Algorithm = Algorithm()
    rollout: Rollout = Rollout()
    train: Train = Train()
    warm_start: WarmStart = WarmStart()
    eval: Eval = Eval()
    guard: Guard = Guard()
    promote: Promote = Promote()
    search: Search = Search()
    swe: Swe = Swe()
    verifier: Verifier = Verifier()
    teacher: Teacher = Teacher()
    moe: Moe = Moe()
    drift: Drift = Drift()
    sampler: Sampler = Sampler()
    vllm: Vllm = Vllm()
    learner: Learner = Learner()
    parallel: Parallel = Parallel()

    @property
    def parts(self) -> dict[str, Part]:
        return {name: table for name, table in self if isinstance(table, Part)}

    @property
    def has_advantages(self) -> bool:
        """Whether tokens are pushed up or down through the importance ratio. A teacher's other KLs go around it."""
        name = self.algorithm.name
        return name != "sft" and (name != "distill" or self.teacher.kl == "sampled")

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


DEFAULTS = Recipe(model=Model(name="?"), task=Task(train="?")).flat()
