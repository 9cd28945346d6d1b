"""verl's settings for the model, the data, the batch and the optimizer are translated into recipe keys."""

import math
import re
from typing import Any

from whyrl.formatting import counted
from whyrl.recipe.importer import shared
from whyrl.recipe.importer.translation import Translation, as_number
from whyrl.recipe.importer.verl_objective import translate_objective, translate_rewards
from whyrl.recipe.importer.verl_settings import RETIRED
from whyrl.recipe.schema import DEFAULTS

INTERPOLATION = re.compile(r"\$\{(?:oc\.select:)?\s*(\w+\.[\w.]+)\s*(?:,[^{}]*)?\}")
MAX_INTERPOLATED = 4096  # characters
FEATURES = {
    "data.shuffle": "takes the prompts in their order",
    "data.train_max_samples": "trains on a sample of the rows",
    "data.custom_cls.path": "reads the data with its own class",
    "model.exclude_modules": "leaves these modules without an adapter",
    "model.lora_adapter_path": "starts from that adapter",
    "rollout.ignore_eos": "samples past the end of a reply",
    "algorithm.use_pf_ppo": "resamples episodes by their reward",
    "algorithm.rollout_correction.rollout_rs": "rejects samples that are far off policy",
    "algorithm.rollout_correction.bypass_mode": "takes the sampler's log-probs for the old ones",
    "algorithm.rollout_correction.rollout_is_batch_normalize": "normalises the correction's weights",
    "trainer.val_only": "only evaluates",
    "trainer.v1.trainer_mode": "samples while it trains",
}


def translate_verl(t: Translation, program: str, gpus: int | None) -> Translation:
    _interpolate(t)
    _model(t)
    _data(t)
    _batch(t)
    translate_rewards(t, program)
    translate_objective(t)
    _sampling(t)
    _hardware(t, gpus)
    _length(t)
    _optimizer(t)
    t.check_features(FEATURES)
    if program != "main_ppo":
        t.assumptions.append(f"The program is `{program}`. It is read as `main_ppo`, whose defaults it may not share.")
    if retired := next(filter(None, map(t.find, RETIRED)), None):
        t.assumptions.append(
            f"`{retired}` suggests an older verl, whose defaults may differ from those used here. verl 0.2 had an "
            "`entropy_coeff` of 0.001, and put the KL in the reward unless `use_kl_loss` was on."
        )
    return t


def _interpolate(t: Translation) -> None:
    """Replace each `${other.setting}` with that setting's value, as Hydra does."""

    def value_of(found: re.Match[str]) -> Any:
        name = found[1].removeprefix(t.trainer.prefix)
        value = t.raw(name) if t.find(name) or name in t.trainer.defaults else found[0]
        return found[0] if len(str(value)) > MAX_INTERPOLATED else value

    for _ in range(3):  # One setting may refer to another that refers to a third.
        for name, value in t.given.items():
            if isinstance(value, str) and len(value) <= MAX_INTERPOLATED and (found := INTERPOLATION.search(value)):
                is_whole = found[0] == value
                t.given[name] = value_of(found) if is_whole else INTERPOLATION.sub(lambda m: str(value_of(m)), value, 4)


def _model(t: Translation) -> None:
    t.put("model.name", t.text("model.path") or "MODEL", "model.path")
    if not (t.find("model.path") and t.text("model.path")):
        t.to_do.append("The file names no model, so `model.name` is a stand-in. Set it.")
    name = "model.enable_gradient_checkpointing"
    t.put("model.gradient_checkpointing", t.flag(name), name)
    t.put("model.lora_rank", t.integer("model.lora_rank"), "model.lora_rank")
    if t.values["model.lora_rank"]:
        t.copy_numbers({"model.lora_alpha": "model.lora_alpha"})
        shared.put_lora_targets(t, "model.target_modules")
    shared.put_template_options(t, "data.apply_chat_template_kwargs")
    if t.text("model.custom_chat_template"):
        t.to_do.append("Save `custom_chat_template` as a file, and name that in `model.chat_template`.")
        t.leave_out("whyrl reads a chat template from a file", "model.custom_chat_template")


def _data(t: Translation) -> None:
    train, held_out = ([str(each) for each in t.items(f"data.{name}_files") if each] for name in ("train", "val"))
    shared.put_training_data(t, train or ["DATA"], "data.train_files")
    if not (train and t.find("data.train_files")):
        t.to_do.append("The file names no data, so `task.train` is a stand-in. Set it.")
    if t.find("data.val_files") and held_out:
        t.put("task.eval", held_out[0] if len(held_out) == 1 else shared.name_sets(held_out), "data.val_files")
    else:
        t.assumptions.append("The file names no `data.val_files`, so nothing is evaluated until you set `task.eval`.")
    t.put("task.prompt_column", t.text("data.prompt_key"), "data.prompt_key")
    t.put("seed", t.integer("data.seed"), "data.seed")
    names = ("data.max_prompt_length", "data.filter_overlong_prompts", "data.truncation")
    t.put("task.max_prompt_tokens", t.integer(names[0], 1), *names)
    if not t.flag(names[1]) and t.choice(names[2]) != "error":
        t.differences.append("verl cuts a prompt to `data.max_prompt_length`. whyrl leaves its row out.")
    if t.flag("rollout.multi_turn.enable"):
        t.to_do.append("The run has several turns. Write its tools as an environment, and name that in `task.env`.")
    if t.flag("distillation.enabled"):
        t.to_do.append("The run distils from a teacher, which is not imported. Add a `[teacher]`.")
    if t.find("data.image_key") and not t.find("data.video_key"):  # A whole config has both.
        t.differences.append("`data.image_key` suggests prompts with images. whyrl trains on text alone.")


def _batch(t: Translation) -> None:
    """Set the size of a rollout. verl counts both its batch and its minibatch in prompts, over all its GPUs."""
    prompts, minibatch = t.integer("data.train_batch_size", 1), t.integer("actor.ppo_mini_batch_size", 1)
    # Search-R1's fork repeats each prompt `n_agent` times, and its minibatch counts the repeats.
    repeats = t.integer("rollout.n_agent", 1)
    group, updates = t.integer("rollout.n", 1) * repeats, max(1, prompts * repeats / minibatch)
    t.put("rollout.prompts", prompts, "data.train_batch_size")
    if group == 1:
        group = DEFAULTS["rollout.group_size"]
        t.approximate(
            f"verl samples one completion per prompt. whyrl's baseline needs a group, so it has {group}.", "rollout.n"
        )
    t.put("rollout.group_size", group, "rollout.n", "rollout.n_agent")
    shared.put_updates(t, updates, "data.train_batch_size", "actor.ppo_mini_batch_size")
    t.put("algorithm.epochs", t.integer("actor.ppo_epochs", 1), "actor.ppo_epochs")
    t.assumptions.append(
        f"A step is one rollout in both: {counted(prompts, 'prompt')} × {group}, in "
        f"{counted(t.values['algorithm.updates'], 'update')}. The number of GPUs does not change that."
    )
    if t.flag("actor.use_dynamic_bsz"):
        names = ("actor.ppo_max_token_len_per_gpu", "actor.use_dynamic_bsz")
        t.put("train.micro_batch_tokens", t.integer(names[0], 1), *names)


def _sampling(t: Translation) -> None:
    lengths = ("rollout.response_length", "data.max_response_length")
    t.put("rollout.max_tokens", t.integer(lengths[0], 1) or t.integer(lengths[1], 1), *lengths)
    t.copy_numbers({"rollout.temperature": "rollout.temperature"})
    shared.put_truncation(t, "rollout", "rollout.top_p", "rollout.top_k")
    t.put("rollout.stop", list(map(str, t.items("rollout.stop"))), "rollout.stop")
    if "task.eval" not in t.values:
        return
    temperature, samples, is_sampled = (f"rollout.val_kwargs.{name}" for name in ("temperature", "n", "do_sample"))
    t.put("eval.temperature", t.number(temperature, 0), temperature, is_sampled)
    shared.put_truncation(t, "eval", "rollout.val_kwargs.top_p", "rollout.val_kwargs.top_k")
    if t.values["eval.temperature"] and not t.flag(is_sampled):
        t.assumptions.append(
            "`val_kwargs` has a temperature but no `do_sample`. The recipe samples, though verl may not."
        )
    if t.values["eval.temperature"]:
        t.put("eval.samples", t.integer(samples, 1), samples)
    else:
        t.leave_out("Evaluation is greedy, so one sample is taken", samples)
    t.put("eval.every", _interval(t, "trainer.test_freq"), "trainer.test_freq")
    t.put("eval.limit", max(0, t.integer("data.val_max_samples")), "data.val_max_samples")


def _interval(t: Translation, name: str) -> int:
    """Return a number of steps, or 0 for never, which verl's users write as -1 or as False."""
    return 0 if t.raw(name) is False else max(0, t.integer(name))


def _hardware(t: Translation, gpus: int | None) -> None:
    if gpus:
        t.leave_out("--gpus overrides these", "trainer.n_gpus_per_node", "trainer.nnodes")
    devices, nodes = (gpus, 1) if gpus else (t.integer("trainer.n_gpus_per_node", 1), t.integer("trainer.nnodes", 1))
    t.put("parallel.devices", devices, *() if gpus else ("trainer.n_gpus_per_node", "trainer.nnodes"))
    if nodes > 1:
        t.to_do.append(f"verl runs on {nodes} machines, and the recipe on one. For several, start it with torchrun.")
    t.put("learner.offload", t.flag("actor.fsdp_config.optimizer_offload"), "actor.fsdp_config.optimizer_offload")
    engine = t.choice("rollout.name")
    t.put("sampler.engine", "local" if engine in ("hf", "naive") else "vllm", "rollout.name")
    if engine not in ("hf", "naive", "vllm", "???"):
        t.assumptions.append(f"vLLM samples in place of {engine}.")
    t.put("vllm.colocate", True)
    name = "rollout.tensor_model_parallel_size"
    t.put("vllm.tensor_parallel", min(devices, t.integer(name, 1)), name)
    t.put("moe.replay", t.flag("rollout.enable_rollout_routing_replay"), "rollout.enable_rollout_routing_replay")


def _length(t: Translation) -> None:
    if steps := t.integer("trainer.total_training_steps", 1):
        t.put("train.steps", steps, "trainer.total_training_steps")
        t.leave_out("`train.steps` sets the length. verl also stops after this many epochs", "trainer.total_epochs")
    else:
        t.put("train.epochs", t.number("trainer.total_epochs", 1), "trainer.total_epochs")
        t.assumptions.append("verl drops each epoch's last, incomplete batch. whyrl does not, and may take more steps.")
        if t.values["algorithm.sampling"] == "dynamic":
            t.assumptions.append("verl's epochs also count the prompts that it drops, so there it takes fewer steps.")
    if every := _interval(t, "trainer.save_freq"):
        t.put("train.checkpoint_every", every, "trainer.save_freq")
    else:
        t.leave_out("whyrl always saves checkpoints, so that a run can resume", "trainer.save_freq")
    t.put(
        "train.keep_checkpoints",
        t.integer("trainer.max_actor_ckpt_to_keep", 0) or None,
        "trainer.max_actor_ckpt_to_keep",
    )
    shared.put_trackers(t, "trainer.logger")


def _optimizer(t: Translation) -> None:
    optim = "actor.optim"
    t.copy_numbers({f"{optim}.lr": "train.lr", f"{optim}.weight_decay": "train.weight_decay"})
    if t.values["train.weight_decay"]:
        t.differences.append("verl decays every weight, and whyrl only the matrices.")
    betas = list(map(as_number, t.items(f"{optim}.betas")))
    if len(betas) != 2 or None in betas:
        raise t.refuse(f"{optim}.betas", "two numbers, as in [0.9,0.999]")
    for number, beta in enumerate(betas, 1):
        t.put(f"train.adam_beta{number}", beta, f"{optim}.betas")
    t.copy_numbers({f"{optim}.override_optimizer_config.eps": "train.adam_epsilon"})
    shared.put_clip_norm(t, f"{optim}.clip_grad")
    if (optimizer := t.choice(f"{optim}.optimizer")) in ("adamw", "adam", "adamw8bit", "_adamw"):
        t.put("learner.optimizer", "adamw-8bit" if "8bit" in optimizer else "adamw", f"{optim}.optimizer")
    else:
        t.approximate(f"verl's optimizer is {optimizer}. whyrl's is AdamW.", f"{optim}.optimizer")

    # The older `warmup_style` wins, as it does in verl.
    name = f"{optim}.warmup_style" if t.find(f"{optim}.warmup_style") else f"{optim}.lr_scheduler_type"
    kind, cycles = str(t.raw(name)).lower(), f"{optim}.num_cycles"
    if kind not in ("constant", "cosine", "linear") or (kind == "cosine" and t.number(cycles) != 0.5):
        t.approximate(f"whyrl has no `{kind}` schedule of this shape.", cycles, *[name] * (kind != "cosine"))
    t.put("train.schedule", kind if kind in ("cosine", "linear") else "constant", name, cycles)
    if (floor := t.number(f"{optim}.min_lr")) and t.values["train.lr"]:
        t.put("train.min_lr_ratio", floor / t.values["train.lr"], f"{optim}.min_lr")
    else:
        t.copy_numbers({f"{optim}.min_lr_ratio": "train.min_lr_ratio"})
    if kind == "cosine":
        t.check_features({f"{optim}.zero_indexed_step": "runs its schedule one step ahead"})
    _warmup(t, f"{optim}.lr_warmup_steps", f"{optim}.lr_warmup_steps_ratio")


def _warmup(t: Translation, steps_name: str, ratio_name: str) -> None:
    warmup, ratio, steps = t.integer(steps_name), t.number(ratio_name, 0), t.values.get("train.steps")
    if warmup > 0:
        t.put("train.warmup_steps", warmup, steps_name)
    elif steps and math.ceil(ratio * steps) != int(ratio * steps):  # verl rounds down, and whyrl up.
        t.put("train.warmup_steps", int(ratio * steps), ratio_name, steps_name)
    else:
        t.put("train.warmup_ratio", ratio, ratio_name, steps_name)
        if ratio and not steps:
            t.assumptions.append("verl rounds the warm-up's length down and whyrl up, so it may be one step longer.")
    shared.put_warmup_start(t)
