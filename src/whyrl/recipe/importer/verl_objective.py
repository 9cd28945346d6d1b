"""verl's rewards, advantages and losses are translated into recipe keys."""

import math

from whyrl.recipe.importer.translation import NO_CLIPPING, Translation, as_number
from whyrl.recipe.importer.verl_settings import OVERLONG
from whyrl.recipe.schema import DEFAULTS
from whyrl.recipe.sections import REWARD_MODEL

REDUCTIONS = {"token-mean": "token-mean", "seq-mean-token-mean": "sequence-mean", "seq-mean-token-sum-norm": "constant"}
SUMS = ("seq-mean-token-sum", "token-sum")
CLIPS = {"vanilla": "ppo", "gspo": "ppo", "cispo": "cispo", "clip_cov": "clip-cov", "kl_cov": "kl-cov", "gpg": "none"}
ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
NEAREST_BASELINES = {"reinforce_plus_plus_baseline": "group-mean", "opo": "group-mean", "gpg": "group-mean"}
LOSS, CORRECTION = "actor.policy_loss", "algorithm.rollout_correction"


def translate_rewards(t: Translation, program: str) -> None:
    function, model = "reward.custom_reward_function", "reward.reward_model"
    if path := t.text(f"{function}.path"):
        is_module = path.startswith("pkg://")
        path = path.removeprefix("pkg://").replace("/", ".") if is_module else path.removeprefix("file://")
        if t.find("custom_reward_function.path") and t.find("custom_reward_function.name"):
            t.spellings[f"{function}.name"] = "custom_reward_function.name"  # A whole config has both names.
        t.put("reward.correctness", f"{path}:{t.text(f'{function}.name')}", f"{function}.path", f"{function}.name")
        if any("custom_reward_function.reward_kwargs." in name for name in t.given):
            t.to_do.append("whyrl passes no `reward_kwargs`. Make them the defaults of the function's arguments.")
    if t.flag(f"{model}.enable") and t.text(f"{model}.model_path") and not path:
        t.put("reward.correctness", REWARD_MODEL, f"{model}.enable")
        t.put("reward_model.name", t.text(f"{model}.model_path"), f"{model}.model_path")
    elif t.flag(f"{model}.enable"):
        t.approximate(
            "verl also runs a reward model, which the recipe does not.", f"{model}.enable", f"{model}.model_path"
        )
    if "reward.correctness" not in t.values:
        t.put("reward.correctness", "math")
        t.differences.append(
            "verl chooses a grader by each row's `data_source`, and the recipe grades every answer as maths, with 0 or "
            "1. For another task, set `reward.correctness` to its `file.py:compute_score`."
        )

    name = "reward.reward_manager.name"
    manager = t.choice(name) if t.find(name) or program == "main_ppo" else "dapo"
    if manager not in ("naive", "dapo", "prime"):
        t.approximate(
            f"whyrl has no `{manager}` reward manager. It calls a function with one completion at a time.", name
        )
    if manager == "dapo" and t.flag(f"{OVERLONG}.enable") and t.number(f"{OVERLONG}.penalty_factor"):
        t.put(
            "algorithm.overlong_buffer", t.integer(f"{OVERLONG}.len", 0), f"{OVERLONG}.len", f"{OVERLONG}.enable", name
        )
        t.copy_numbers({f"{OVERLONG}.penalty_factor": "algorithm.overlong_penalty"})
        if t.values["reward.correctness"] == "math":
            t.differences.append(
                "verl's grader for DAPO's data gives -1 or 1. Beside 0 or 1 the overlong penalty counts twice as much, "
                "so on that data halve `algorithm.overlong_penalty`."
            )


def translate_objective(t: Translation) -> None:
    _advantages(t)
    _policy_loss(t)
    _reduction(t)
    _kl(t)
    _correction(t)
    t.copy_numbers({"actor.entropy_coeff": "algorithm.entropy_coef"})
    _dynamic_sampling(t)


def _advantages(t: Translation) -> None:
    name, by_std = "algorithm.adv_estimator", "algorithm.norm_adv_by_std_in_grpo"
    estimator = t.choice(name).removesuffix("_vectorized")
    if estimator == "rloo":
        t.put("algorithm.baseline", "leave-one-out", name)
    elif estimator in ("grpo", "gdpo"):
        t.put("algorithm.baseline", "group-std" if t.flag(by_std) else "group-mean", name, by_std)
    else:
        baseline = NEAREST_BASELINES.get(estimator, "group-std")
        what = "PPO with a critic (`gae`)" if estimator == "gae" else f"the `{estimator}` estimator"
        t.approximate(f"verl trains by {what}, which whyrl does not have. The recipe is GRPO, with {baseline}.", name)
        t.put("algorithm.baseline", baseline)
    if estimator == "gdpo":
        if t.values["algorithm.baseline"] != "group-std":
            t.approximate("In whyrl, GDPO always divides by each reward's standard deviation.", by_std)
            t.put("algorithm.baseline", "group-std", name)
        t.put("reward.normalize", True, name)
        t.to_do.append(
            "GDPO normalises each reward on its own. Give each of `gdpo_reward_keys` a function in `[reward]`."
        )
        t.differences.append("GDPO's last normalisation is over episodes in whyrl, and over tokens in verl.")


def _policy_loss(t: Translation) -> None:
    name = f"{LOSS}.loss_mode"
    if (mode := t.choice(name)) not in CLIPS:
        t.approximate(f"whyrl has no `{mode}` loss. The recipe has PPO's clipped loss.", name)
    t.put("algorithm.clip", CLIPS.get(mode, "ppo"), name)
    t.put("algorithm.ratio", "sequence" if mode == "gspo" else "token", *[name] * (mode == "gspo"))
    t.put("algorithm.clip_low", min(1.0, t.number("actor.clip_ratio_low")), "actor.clip_ratio_low")
    t.copy_numbers({"actor.clip_ratio_high": "algorithm.clip_high"})
    if mode == "vanilla" and t.values["algorithm.updates"] * t.values["algorithm.epochs"] > 1:
        bound = t.number("actor.clip_ratio_c")
        t.approximate(
            f"Under a negative advantage verl caps the ratio at {bound:g}. whyrl has no dual clip.",
            "actor.clip_ratio_c",
        )
    if mode == "clip_cov":
        keys = {"ratio": "fraction", "lb": "low", "ub": "high"}
        t.copy_numbers({f"{LOSS}.clip_cov_{theirs}": f"algorithm.cov_{ours}" for theirs, ours in keys.items()})
    if mode == "kl_cov":
        t.copy_numbers({f"{LOSS}.kl_cov_ratio": "algorithm.cov_fraction", f"{LOSS}.ppo_kl_coef": "algorithm.cov_coef"})
        if percent := t.number("actor.k_percent"):  # as the method's authors spell it
            t.put("algorithm.cov_fraction", percent / 100, "actor.k_percent")
    if mode.endswith("_cov"):
        t.differences.append("verl selects tokens by covariance within a micro-batch, and whyrl within a minibatch.")


def _reduction(t: Translation) -> None:
    name, scale = "actor.loss_agg_mode", "actor.loss_scale_factor"
    if (mode := t.choice(name)) not in (*REDUCTIONS, *SUMS):
        raise t.refuse(name, f"one of {', '.join([*REDUCTIONS, *SUMS])}")
    t.put("algorithm.reduction", REDUCTIONS.get(mode, "constant"), name)
    if mode == "seq-mean-token-sum-norm" and t.number(scale) == t.integer("data.max_response_length"):
        t.put("algorithm.reduction", "constant", name, scale)
    elif REDUCTIONS.get(mode, "constant") == "constant":
        t.approximate(
            f"whyrl divides the summed loss by episodes × `rollout.max_tokens`, and `{mode}` by another number. That "
            "changes the gradient's norm, and so when it is clipped.",
            scale,
        )


def _kl(t: Translation) -> None:
    in_loss = ("actor.use_kl_loss", "actor.kl_loss_coef", "actor.kl_loss_type")
    in_reward = ("algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef", "algorithm.kl_penalty")
    active = [names for names in (in_loss, in_reward) if t.flag(names[0]) and t.number(names[1])]
    if t.values.get("reward.normalize") and in_reward in active:
        t.approximate("With GDPO, whyrl takes no KL term in the reward. Set one in the loss instead.", *in_reward)
        active.remove(in_reward)
    if len(active) == 2:
        t.approximate("verl has a KL term in the loss and another in the reward. The recipe has the first.", *in_reward)
    if not active:
        t.put("algorithm.kl_coef", 0.0, in_loss[0], in_reward[0])
        return
    switch, coef, kind = active[0]
    place, chosen = "loss" if active[0] is in_loss else "reward", t.choice(kind)
    # In the loss, a `+` keeps an estimator's value and gives it the gradient of k2.
    estimator = "k2" if chosen.endswith("+") and place == "loss" else ESTIMATORS.get(chosen.rstrip("+"))
    if (place, estimator) == ("loss", "k1"):
        t.approximate("In the loss, verl's `kl` has an expected gradient of 0, so the recipe has no KL term.", *in_loss)
        return
    if not estimator:
        t.approximate(f"whyrl has no `{chosen}` estimator of the KL. The recipe has k3.", kind)
    elif estimator == "k3":
        t.differences.append("verl clamps each token's KL at 10, and whyrl does not.")
    t.put("algorithm.kl_coef", t.number(coef), switch, coef)
    t.put("algorithm.kl_in", place, switch)
    t.put("algorithm.kl_estimator", estimator or "k3", kind)
    if place == "reward":
        t.check_features({"algorithm.kl_ctrl.type": "adapts the KL's weight"})


def _correction(t: Translation) -> None:
    level, bounds, old = f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_is_threshold", "actor.tis_imp_ratio_cap"
    if t.choice(level) in ("token", "sequence"):
        # A threshold such as 0.5_5.0 masks the weights outside that range.
        numbers = [as_number(each) for each in str(t.resolved(bounds)).split("_")]
        if None in numbers or len(numbers) > 2:
            raise t.refuse(bounds, "a number, or two as in 0.5_5.0")
        t.put("algorithm.correction", f"{t.choice(level)}-{'mask' if numbers[1:] else 'truncate'}", level)
        t.put("algorithm.correction_cap", min(numbers[-1] or 0.0, NO_CLIPPING), bounds)
        t.put("algorithm.correction_floor", numbers[0] if numbers[1:] else None, bounds)
    elif t.choice(level) not in ("none", "false"):
        t.approximate(f"whyrl has no correction at the level `{t.choice(level)}`.", level)
    elif t.number(old) > 0:
        t.put("algorithm.correction", "token-truncate", old)
        t.copy_numbers({old: "algorithm.correction_cap"})


def _dynamic_sampling(t: Translation) -> None:
    switch, limit = "algorithm.filter_groups.enable", "algorithm.filter_groups.max_num_gen_batches"
    t.put("algorithm.sampling", "dynamic" if t.flag(switch) else "plain", switch)
    if not t.flag(switch):
        return
    prompts, rounds = t.values["rollout.prompts"], DEFAULTS["algorithm.sampling_rounds"]
    if (batches := t.integer(limit)) > 0:
        rounds = max(2, math.ceil(batches * (t.integer("data.gen_batch_size", 1) or prompts) / prompts))
    t.put("algorithm.sampling_rounds", rounds, limit, "data.gen_batch_size")
    t.differences.append(
        f"whyrl drops groups by their correctness. After {rounds} batches it trains on those that it has, while verl "
        "needs a full batch."
    )
