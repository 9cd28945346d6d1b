"""The settings of TRL's GRPO trainer are translated into recipe keys."""

import math
from fractions import Fraction
from typing import Any

from whyrl.errors import InputError
from whyrl.formatting import counted
from whyrl.recipe.importer import shared
from whyrl.recipe.importer.documents import dotted
from whyrl.recipe.importer.translation import NO_CLIPPING, NO_COUNTERPART, Translation
from whyrl.recipe.importer.trl_data import translate_data, translate_rewards
from whyrl.recipe.importer.trl_settings import DEFAULTS, EARLY_DEFAULTS, RETIRED, TRL

GRPO_ONLY = ("num_generations", "reward_funcs", "reward_model_name_or_path", "num_iterations", "scale_rewards")
OTHER_METHODS = ("packing", "max_length", "max_seq_length", "dataset_text_field", "num_ppo_epochs", "distributed_type")
REDUCTIONS = {"grpo": "sequence-mean", "dapo": "token-mean", "cispo": "token-mean", "dr_grpo": "constant"}
NEAREST_REDUCTIONS = {"sapo": "sequence-mean", "luspo": "constant", "vespo": "token-mean", "bnpo": "token-mean"}
BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps", "generation_batch_size", "steps_per_generation")
FEATURES = {
    "min_p": "samples with min-p",
    "repetition_penalty": "penalises repeated tokens as it samples",
    "vllm_structured_outputs_regex": "constrains what it samples",
    "delta": "also caps the ratio of tokens with a negative advantage",
    "top_entropy_quantile": "trains only the tokens of highest entropy",
    "off_policy_mask_threshold": "masks sequences that are far off policy",
    "sync_ref_model": "moves the reference towards the policy",
    "use_adaptive_entropy": "adapts the entropy bonus",
    "neftune_noise_alpha": "adds noise to the embeddings",
    "shuffle_dataset": "takes the prompts in their order",
    "load_in_8bit": "keeps the frozen weights in 8 bits",
}
LORA_FEATURES = {
    "use_dora": "trains DoRA",
    "lora_modules_to_save": "also trains these modules in full",
}


def translate_trl(document: dict[str, Any], source: str, gpus: int | None) -> Translation:
    given = dict(dotted(document))
    t = Translation(TRL, source, given, spellings=_lifted_names(document, given))
    if not any(map(t.find, GRPO_ONLY)) and (other := next((each for each in OTHER_METHODS if each in given), None)):
        raise InputError(f"{source} has `{other}` and none of GRPO's own settings. Only a GRPO config can be imported.")
    if sum(bool(t.find(name)) for name in DEFAULTS) < min(2, len(given)) or not given:
        raise InputError(
            f"{source} has no settings of TRL or of verl. `whyrl recipes --help` says what can be imported."
        )
    _model(t)
    translate_data(t)
    translate_rewards(t)
    _sampling(t)
    per_rollout = _batch(t, gpus)
    _objective(t)
    _length(t, per_rollout)
    _optimizer(t)
    _schedule(t, per_rollout)
    t.check_features(FEATURES)
    retired = [name for name in RETIRED if name in t.spellings]
    if retired and (missing := [f"{name} = {old}" for name, old in EARLY_DEFAULTS.items() if not t.find(name)]):
        t.assumptions.append(
            f"`{retired[0]}` shows that the file is for an older TRL, whose defaults may differ from those used here. "
            f"TRL 0.15 had {', '.join(missing)}, and no correction for vLLM."
        )
    return t


def _lifted_names(document: dict[str, Any], given: dict[str, Any]) -> dict[str, str]:
    """Return TRL's names for the settings that a script keeps in sections, as in `training.learning_rate`."""
    sections = [name for name, table in document.items() if isinstance(table, dict) and "kwargs" not in name]
    sections = [name for name in sections if not any(word in name for word in ("sft", "dpo", "eval", "mixture"))]
    lifted: dict[str, str] = {}
    for section in sorted(sections, key=lambda name: "num_generations" not in document[name]):
        if document[section].keys() & TRL.defaults.keys():
            own = {name.removeprefix(f"{section}."): name for name in given if name.startswith(f"{section}.")}
            lifted = {name: full for name, full in own.items() if name not in given} | lifted
    return lifted


def _model(t: Translation) -> None:
    t.put("model.name", t.text("model_name_or_path") or "MODEL", "model_name_or_path")
    if not t.text("model_name_or_path"):
        t.to_do.append("The file names no model. Set `model.name`.")
    t.put("model.revision", t.text("model_revision") or None, "model_revision")
    t.put("model.device", "cpu" if t.flag("use_cpu") else "auto", "use_cpu")
    is_fp32 = t.find("bf16") and not t.flag("bf16") and not t.flag("fp16")
    t.put("model.precision", "fp32" if is_fp32 else "auto", "bf16")
    t.check_features({"fp16": "computes in fp16"})
    is_checkpointed = not t.find("activation_checkpointing") or t.flag("activation_checkpointing")
    t.put("model.gradient_checkpointing", is_checkpointed, "activation_checkpointing")
    shared.put_template_options(t, "chat_template_kwargs")
    if t.text("chat_template"):
        t.to_do.append("Save `chat_template` as a file, and name that in `model.chat_template`.")
        t.leave_out("whyrl reads a chat template from a file", "chat_template")
    # TRL ignores its own `lora_r` without `use_peft`. Any other spelling is a script's, which would not.
    if not (t.flag("use_peft") if t.find("use_peft") else t.find("lora_r") not in (None, "lora_r")):
        if t.find("lora_r") and not t.find("use_peft"):
            t.assumptions.append(
                "`lora_r` is ignored without `use_peft`, as in TRL. For an adapter, set `model.lora_rank`."
            )
        t.leave_out("`use_peft` is off, so every weight is trained", "use_peft", "lora_r", "lora_alpha", "load_in_4bit")
        return
    rank, alpha = t.integer("lora_r", 1), t.number("lora_alpha")
    t.put("model.lora_rank", rank, "use_peft", "lora_r")
    t.put("model.lora_alpha", alpha * math.sqrt(rank) if t.flag("use_rslora") else alpha, "lora_alpha", "use_rslora")
    shared.put_lora_targets(t, "lora_target_modules")
    if not t.find("lora_target_modules"):
        t.differences.append(
            "PEFT adapts its own choice of modules, often q_proj and v_proj. whyrl adapts all of them."
        )
    if dropout := t.number("lora_dropout"):
        t.approximate(f"TRL's adapter has a dropout of {dropout:g}, and whyrl's has none.", "lora_dropout")
    t.put("learner.quantization", "nf4" if t.flag("load_in_4bit") else "none", "load_in_4bit")
    t.check_features(LORA_FEATURES)


def _sampling(t: Translation) -> None:
    t.put("seed", t.integer("seed"), "seed")
    t.put("rollout.max_tokens", t.integer("max_completion_length", 1), "max_completion_length")
    if t.given.get(t.spellings.get("max_completion_length", ""), 0) is None:
        t.to_do.append("`max_completion_length` is null, but whyrl needs a limit. Check `rollout.max_tokens`.")
    # An entry of `generation_kwargs` overrides the setting of the same name.
    for name in ("temperature", "top_p", "top_k"):
        if found := t.find(f"generation_kwargs.{name}"):
            t.leave_out("`generation_kwargs` overrides these", name)
            t.spellings[name] = found
    t.copy_numbers({"temperature": "rollout.temperature"})
    shared.put_truncation(t, "rollout", "top_p", "top_k")
    t.put("rollout.stop", list(map(str, t.items("generation_kwargs.stop"))), "generation_kwargs.stop")
    t.put("sampler.engine", "vllm" if t.flag("use_vllm") else "local", "use_vllm")
    if t.flag("use_vllm"):
        # Before TRL had `vllm_mode`, vLLM ran on a GPU of its own.
        is_colocated = t.choice("vllm_mode") == "colocate" and (t.find("vllm_mode") or not t.find("vllm_device"))
        t.put("vllm.colocate", bool(is_colocated), "vllm_mode", "vllm_device")
        t.put("vllm.tensor_parallel", t.integer("vllm_tensor_parallel_size", 1), "vllm_tensor_parallel_size")
    if t.values.get("task.eval"):  # TRL evaluates as it samples for training.
        samples = "num_generations_eval" if t.find("num_generations_eval") else "num_generations"
        t.put("eval.samples", t.integer(samples, 1), samples)
        t.copy_numbers({"temperature": "eval.temperature"})
        shared.put_truncation(t, "eval", "top_p", "top_k")


def _batch(t: Translation, gpus: int | None) -> Fraction:
    """Set the size of a rollout and of its updates, and return how many of TRL's steps one of whyrl's is."""
    per_device, accumulation = t.integer(BATCH[0], 1), t.integer(BATCH[1], 1)
    completions, passes = t.integer("generation_batch_size", 1), t.integer("steps_per_generation", 1)
    group, iterations = t.integer("num_generations", 2), t.integer("num_iterations", 1)
    if gpus:
        t.leave_out("--gpus overrides this", "num_processes")
        t.spellings.pop("num_processes", None)
    known = gpus or t.integer("num_processes", 1)
    if completions and passes and not known:  # A saved `GRPOConfig` has both, and they give the number of GPUs.
        known = max(1, completions // (per_device * passes))
    per_gpu = per_device * (passes or accumulation)
    # TRL needs whole groups, so the file may rule out the smallest numbers of GPUs.
    processes = known or (1 if completions else group // math.gcd(group, per_gpu))
    completions = completions or per_gpu * processes
    if completions % group:
        raise InputError(
            f"{t.source}: on {counted(processes, 'GPU')}, TRL would generate {completions} completions at a time, "
            f"which `num_generations` ({group}) does not divide. Check the file, and --gpus."
        )
    if not known:
        scaled = (
            "`algorithm.updates` is divided" if t.find("generation_batch_size") else "`rollout.prompts` is multiplied"
        )
        t.assumptions.append(
            f"The file does not say how many GPUs train. This is the batch of {counted(processes, 'GPU')}, the fewest "
            f"that make whole groups. With more, {scaled} in proportion: import it again with --gpus N."
        )
    t.put("parallel.devices", known, "num_processes")

    per_step = per_device * processes * accumulation
    updates, epochs = Fraction(completions, per_step), Fraction(iterations)
    if updates < 1:  # An optimizer step spans several generations, whose weights are the same, or several passes.
        epochs = max(Fraction(1), updates * iterations)
        completions, updates = completions * max(1, round(1 / (updates * iterations))), Fraction(1)
        if epochs.denominator > 1 or per_step % completions:
            t.differences.append("TRL's optimizer steps do not line up with its generations here. whyrl's always do.")
    t.put("rollout.prompts", completions // group, *BATCH, "num_generations", "num_processes")
    t.put("rollout.group_size", group, "num_generations")
    shared.put_updates(t, float(updates), "generation_batch_size", "steps_per_generation")
    t.put("algorithm.epochs", round(epochs), "num_iterations")
    per_rollout = updates * epochs
    t.assumptions.append(
        f"A step of TRL trains on {per_device} per device × {counted(processes, 'GPU')} × {accumulation} accumulated "
        f"= {per_step} completions. A step of whyrl is one rollout, of {counted(completions // group, 'prompt')} × "
        f"{group}, and so {float(per_rollout):.4g} of TRL's."
    )
    if updates > 1:
        t.differences.append("A minibatch is whole groups in whyrl, and shuffled completions in TRL.")
    return per_rollout


def _objective(t: Translation) -> None:
    loss = t.choice("loss_type")
    if loss not in REDUCTIONS | NEAREST_REDUCTIONS:
        raise t.refuse("loss_type", f"one of {', '.join(REDUCTIONS | NEAREST_REDUCTIONS)}")
    if loss == "bnpo":
        t.differences.append("`bnpo` averages over the tokens of each micro-batch, and whyrl over those of an update.")
    elif loss in NEAREST_REDUCTIONS:
        t.approximate(f"whyrl has no `{loss}` loss. The recipe has PPO's clipped loss.", "loss_type")
    t.put("algorithm.reduction", (REDUCTIONS | NEAREST_REDUCTIONS)[loss], "loss_type")
    low, high = t.number("epsilon"), t.number("epsilon_high")
    if loss == "cispo":  # `epsilon_high` is then the bound itself.
        t.put("algorithm.clip", "cispo", "loss_type")
        t.put("algorithm.clip_low", 1.0)
        t.put("algorithm.clip_high", (5.0 if high is None else high) - 1, "epsilon_high")
    else:
        t.put("algorithm.clip_low", min(low, 1.0), "epsilon")
        t.put("algorithm.clip_high", low if high is None else high, "epsilon" if high is None else "epsilon_high")
    t.put("algorithm.ratio", t.choice("importance_sampling_level"), "importance_sampling_level")

    scale = {"true": "group", "false": "none"}.get(t.choice("scale_rewards"), t.choice("scale_rewards"))
    if scale not in ("group", "batch", "none"):
        raise t.refuse("scale_rewards", "group, batch or none")
    if t.choice("multi_objective_aggregation") == "normalize_then_sum":  # TRL then ignores `scale_rewards`.
        t.put("algorithm.baseline", "group-std")
    else:
        t.put("algorithm.baseline", "group-std" if scale == "group" else "group-mean", "scale_rewards")
    if scale == "batch" and t.values["algorithm.baseline"] == "group-mean":
        t.approximate(
            '`scale_rewards` is "batch": TRL divides advantages by the standard deviation of all the rewards. whyrl '
            "only subtracts the group's mean, which keeps their proportions but not their size.",
            "scale_rewards",
        )
    t.put("algorithm.mask_truncated", t.flag("mask_truncated_completions"), "mask_truncated_completions")
    if t.values["algorithm.mask_truncated"] and loss in ("grpo", "dr_grpo"):
        t.differences.append("TRL counts masked completions in the loss's denominator, and whyrl does not.")
    t.copy_numbers({"beta": "algorithm.kl_coef", "entropy_coef": "algorithm.entropy_coef"})
    t.put(
        "algorithm.kl_estimator", "k3-corrected" if t.flag("use_bias_correction_kl") else "k3", "use_bias_correction_kl"
    )
    t.copy_numbers({"router_aux_loss_coef": "moe.balance_coef"})
    if t.flag("use_vllm"):
        _correction(t)


def _correction(t: Translation) -> None:
    switch, mode, cap, floor = (
        f"vllm_importance_sampling_{end}" for end in ("correction", "mode", "clip_max", "clip_min")
    )
    kind = t.choice(mode).replace("_", "-") if t.flag(switch) else "none"
    t.put("algorithm.correction", kind, switch, mode)
    is_unbounded = not t.find(cap) and cap in t.spellings
    t.put("algorithm.correction_cap", NO_CLIPPING if is_unbounded else t.number(cap), cap)
    if kind.endswith("truncate") and t.number(floor):
        t.approximate("TRL also raises small correction weights to a floor, and whyrl does not.", floor)
    else:
        t.copy_numbers({floor: "algorithm.correction_floor"})


def _length(t: Translation, per_rollout: Fraction) -> None:
    if (steps := t.integer("max_steps")) > 0:
        t.put("train.steps", math.ceil(steps / per_rollout), "max_steps")
    else:
        t.put("train.epochs", t.number("num_train_epochs", 1e-9), "num_train_epochs", "max_steps")

    def interval(name: str) -> int | None:
        """Return a number of TRL's steps in whyrl's. Below 1, it is a fraction of the run."""
        if (every := t.number(name, 0)) < 1 and steps <= 0:
            t.leave_out("These are fractions of a run whose length depends on the data", name)
            return None
        return max(1, round((every if every >= 1 else math.ceil(every * steps)) / per_rollout))

    by_steps = "whyrl saves and evaluates every so many steps, and at the end"
    if t.choice("save_strategy") == "steps":
        t.put("train.checkpoint_every", interval("save_steps"), "save_steps", "save_strategy")
    else:
        t.leave_out(by_steps, "save_strategy")
    t.put("train.keep_checkpoints", t.integer("save_total_limit", 0) or None, "save_total_limit")
    if t.choice("eval_strategy") == "steps":
        name = "eval_steps" if t.find("eval_steps") else "logging_steps"
        t.put("eval.every", interval(name), name, "eval_strategy")
    elif t.choice("eval_strategy") == "epoch":
        t.approximate(
            "TRL evaluates after each epoch. To do so, set `eval.every` to the steps in one.", "eval_strategy"
        )
    shared.put_trackers(t, "report_to")
    if t.choice("resume_from_checkpoint") not in ("none", "false"):
        t.to_do.append("whyrl cannot resume TRL's run. To start from its weights, name the checkpoint in `model.name`.")
        t.leave_out(NO_COUNTERPART, "resume_from_checkpoint")


def _optimizer(t: Translation) -> None:
    names = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
    t.copy_numbers({"learning_rate": "train.lr"} | {name: f"train.{name}" for name in names})
    shared.put_clip_norm(t, "max_grad_norm")
    if "adamw" not in (optimizer := t.choice("optim")):
        t.approximate(f"TRL's optimizer is {optimizer}. whyrl's is AdamW, which may need another rate.", "optim")
    else:
        t.put("learner.optimizer", "adamw-8bit" if optimizer.endswith("8bit") else "adamw", "optim")


def _schedule(t: Translation, per_rollout: Fraction) -> None:
    kind, lr = t.choice("lr_scheduler_type"), t.values["train.lr"]
    min_lr, rate, cycles, power, end = (
        f"lr_scheduler_kwargs.{name}" for name in ("min_lr", "min_lr_rate", "num_cycles", "power", "lr_end")
    )
    schedule = {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine", "polynomial": "linear"}.get(
        kind, kind
    )
    is_exact = {"cosine": t.number(cycles) == 0.5, "linear": t.number(power) == 1, "constant": True}.get(schedule)
    if not is_exact:
        schedule = "cosine" if "cosine" in kind else "linear" if kind == "polynomial" else "constant"
        t.approximate(f"whyrl has no `{kind}` schedule of this shape. The recipe's is {schedule}.", cycles, power)
    t.put("train.schedule", schedule, "lr_scheduler_type", cycles, power)
    if kind == "polynomial" and lr:
        t.put("train.min_lr_ratio", t.number(end) / lr, end)
    elif "min_lr" in kind and lr:
        t.put("train.min_lr_ratio", floor / lr if (floor := t.number(min_lr)) else t.number(rate), min_lr, rate)

    warmup, ratio = t.number("warmup_steps", 0), t.number("warmup_ratio", 0)
    if kind == "constant":
        t.leave_out("TRL's `constant` schedule has no warm-up", "warmup_steps", "warmup_ratio")
    elif warmup >= 1:
        t.put("train.warmup_steps", math.ceil(int(warmup) / per_rollout), "warmup_steps")
    else:  # Below 1, `warmup_steps` is a ratio too.
        t.put("train.warmup_ratio", warmup or ratio, "warmup_steps", *["warmup_ratio"] * (not warmup))
    shared.put_warmup_start(t)
    if per_rollout > 1 and (schedule != "constant" or t.values.get("train.warmup_from_zero")):
        t.differences.append("The learning rate changes with each update in TRL, and with each rollout in whyrl.")
