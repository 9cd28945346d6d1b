"""From a scored rollout to new weights."""

from statistics import fmean

import torch
from torch import Tensor

from whyrl.recipe.schema import AlgorithmConfig, Recipe
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.routing import Routing
from whyrl.trainer.models.logprobs import Measure, entropy
from whyrl.trainer.objectives.advantages import group_advantages, turn_advantages
from whyrl.trainer.objectives.losses import (
    choose_tokens,
    clipped,
    importance_ratio,
    kl_estimate,
    mismatch_ratio,
    mismatch_weights,
    objective,
    reduction_weights,
)
from whyrl.trainer.rollout.episode import Episode

BY_COVARIANCE = ("clip-cov", "kl-cov")  # the clips that choose tokens over a whole update


def assign_credit(learner: Learner, rollout: list[Episode], recipe: Recipe) -> Batch:
    algorithm = recipe.algorithm
    temperature = 1.0 if algorithm.is_supervised else recipe.rollout.temperature
    # With nothing kept, one group stays for the comparison with the sampler. It is not trained on.
    episodes = [episode for episode in rollout if episode.kept] or rollout[: recipe.rollout.group_size]
    batch = Batch.of(episodes, temperature, recipe.train.micro_batch_tokens)
    batch.rollout = rollout
    tokens, everything = batch.tokens, range(len(episodes))
    if algorithm.is_supervised:
        tokens.advantage.fill_(1.0)
        return batch

    rewards = torch.tensor([torch.nan if e.reward is None else e.reward for e in episodes], dtype=torch.float64)
    if algorithm.kl_coef:
        with learner.using(learner.reference):
            tokens.reference = batch.logprobs(learner.policy, everything)
    if algorithm.kl_coef and algorithm.kl_in == "reward":
        tokens.old = batch.logprobs(learner.policy, everything)
        kl = kl_estimate(tokens.old, tokens.old, tokens.reference, algorithm.kl_estimator)
        rewards.index_add_(0, tokens.episode, kl.double(), alpha=-algorithm.kl_coef)
    if not algorithm.is_teacher_only:
        tokens.advantage = token_advantages(batch, rewards, algorithm.baseline)
    if learner.teacher:
        learner.teacher.read(batch)
        trained = set(map(id, episodes))
        if rest := [each for each in rollout if each.length and id(each) not in trained]:  # for `teacher_kl`
            learner.teacher.read(Batch.of(rest, temperature, recipe.train.micro_batch_tokens))
        if recipe.teacher.kl == "sampled":
            tokens.advantage -= recipe.teacher.coef * (tokens.sampler - batch.lesson["logprobs"])
    return batch


def token_advantages(batch: Batch, rewards: Tensor, baseline: str) -> Tensor:  # [episodes] -> [tokens]
    episodes, groups = batch.episodes, torch.tensor([episode.group for episode in batch.episodes])
    if not any(any(episode.turn_rewards) for episode in episodes):
        return group_advantages(rewards, groups, baseline)[batch.tokens.episode]
    turns = max(len(episode.turns) for episode in episodes)
    earned = [episode.turn_rewards + [0.0] * (turns - len(episode.turn_rewards)) for episode in episodes]
    turn_of = [turn for episode in episodes for turn, length in enumerate(episode.turns) for _ in range(length)]
    by_turn = turn_advantages(rewards, torch.tensor(earned, dtype=torch.float64), groups, baseline)
    return by_turn[batch.tokens.episode, torch.tensor(turn_of)]


def update(learner: Learner, batch: Batch, recipe: Recipe, step: int, lr: float) -> dict[str, float]:
    """All of a rollout's optimizer steps. Returns their metrics."""
    algorithm, tokens = recipe.algorithm, batch.tokens
    # A share with nothing to teach is no update: on a zero gradient, Adam's momentum would still move the weights.
    shares = [share for share in split_minibatches(batch, algorithm) if episodes_with_gradient(batch, share, recipe)]
    for share in shares:
        places = batch.places(share)
        tokens.weight[places] = reduction_weights(
            tokens.episode[places], algorithm.reduction, recipe.rollout.max_tokens
        )
    routing = Routing(learner.policy, batch, recipe, step) if learner.policy.routers else None
    record_old_logprobs(learner, batch, shares, recipe)

    results = []
    for number, share in enumerate(shares * algorithm.epochs):
        if routing:
            routing.before_update(share)
        generator = torch.Generator().manual_seed(derive_seed(recipe.seed, "covariance", step, number))
        result = accumulate_gradient(learner, batch, share, recipe, generator, first=number == 0)
        results.append(result | {"grad_norm": learner.step(lr)})
    metrics = {"lr": lr} | summarise(results or [{"loss": 0.0, "grad_norm": 0.0}]) | kl_metrics(batch, algorithm)
    return metrics | routing.finish() if routing else metrics


def record_old_logprobs(learner: Learner, batch: Batch, shares: list[list[int]], recipe: Recipe) -> None:
    """For every update but the first, which finds its own in its forward pass: so one update needs no extra pass."""
    subsets = shares[1:]
    if recipe.algorithm.clip not in BY_COVARIANCE:  # those two rank every token, tied or not
        subsets = [episodes_with_gradient(batch, share, recipe) for share in subsets]
    if not shares:  # nothing will be trained, but one group is still compared with the sampler
        subsets = [list(range(min(len(batch.episodes), recipe.rollout.group_size)))]
    for subset in subsets:
        batch.tokens.old[batch.places(subset)] = batch.logprobs(learner.policy, subset)


def accumulate_gradient(
    learner: Learner, batch: Batch, share: list[int], recipe: Recipe, generator: torch.Generator, first: bool
) -> dict[str, float]:
    algorithm, tokens, everywhere = recipe.algorithm, batch.tokens, batch.places(share)
    if algorithm.clip in BY_COVARIANCE:
        current = batch.logprobs(learner.policy, share)
        if first:
            tokens.old[everywhere] = current
        tokens.chosen[everywhere] = choose_tokens(current, tokens[everywhere], algorithm, generator)

    total, clips, ratio_max, mine = 0.0, 0, 0.0, list[int]()
    for micro in batch.passes(learner.policy, episodes_with_gradient(batch, share, recipe)):
        places, mine = batch.places(micro), mine + micro
        scores = batch.forward(learner.policy, micro, logit_statistics(learner, batch, places, algorithm))
        logprobs = scores["logprobs"]
        if first:
            tokens.old[places] = logprobs.detach().cpu()
        part = tokens[places].to(logprobs.device)
        loss = objective(logprobs, scores.get("entropy"), part, algorithm)
        if "teacher_kl" in scores:
            loss = loss + recipe.teacher.coef * (part.weight * scores["teacher_kl"]).sum()
        if "balance" in scores:
            loss = loss + scores["balance"].sum()
        loss.backward()
        total += loss.item()
        clips += int(clipped(logprobs.detach(), part, algorithm).sum())
        ratio_max = max(ratio_max, importance_ratio(logprobs.detach(), part, algorithm.ratio).max().item())

    # Every rank ends with the same batch and the same metrics, and so takes the same branches.
    reports = learner.policy.all_gather_object((total, clips, ratio_max, mine, tokens.old[batch.places(mine)]))
    totals, counts, ratios, subsets, olds = zip(*reports, strict=True)
    tokens.old[torch.cat([batch.places(subset) for subset in subsets])] = torch.cat(olds)
    metrics = {"loss": sum(totals)}
    if algorithm.updates * algorithm.epochs > 1:
        metrics |= {"clip_fraction": sum(counts) / len(everywhere), "ratio_max": max(ratios)}
    if algorithm.clip in BY_COVARIANCE:
        metrics["cov_tokens"] = tokens.chosen[everywhere].sum().item()
    return metrics


def logit_statistics(learner: Learner, batch: Batch, places: Tensor, algorithm: AlgorithmConfig) -> list[Measure]:
    """What the loss needs of the whole distribution at the tokens `places`."""
    needed: list[Measure] = [entropy] if algorithm.entropy_coef else []
    if learner.teacher and learner.teacher.kl != "sampled" and not algorithm.is_supervised:  # as a warm start is
        needed.append(learner.teacher.divergence(batch, places))
    return needed


def split_minibatches(batch: Batch, algorithm: AlgorithmConfig) -> list[list[int]]:
    """The episodes of each update, in whole groups. Those left out count in no denominator either."""
    groups: dict[int, list[int]] = {}
    for index, episode in enumerate(batch.episodes):
        unscored = episode.stop == "fault" if not algorithm.uses_reward else episode.reward is None
        masked = algorithm.mask_truncated and episode.truncated
        if episode.kept and episode.length and not unscored and not masked:
            groups.setdefault(episode.group, []).append(index)
    dealt = [list(groups.values())[start :: algorithm.updates] for start in range(algorithm.updates)]
    return [[index for group in share for index in group] for share in dealt if share]


def episodes_with_gradient(batch: Batch, share: list[int], recipe: Recipe) -> list[int]:
    """The episodes that can have a gradient. The others, such as tied groups, never go through the model."""
    algorithm = recipe.algorithm
    regularised = algorithm.entropy_coef or recipe.moe.balance_coef or (algorithm.kl_coef and algorithm.kl_in == "loss")
    if batch.lesson or regularised:
        return share
    matters = batch.tokens.advantage != 0
    if algorithm.clip == "kl-cov":
        matters |= batch.tokens.chosen
    live = set(batch.tokens.episode[matters].tolist())
    return [index for index in share if index in live]


def summarise(results: list[dict[str, float]]) -> dict[str, float]:
    return {key: (max if key == "ratio_max" else fmean)([result[key] for result in results]) for key in results[0]}


def kl_metrics(batch: Batch, algorithm: AlgorithmConfig) -> dict[str, float]:
    """How far the trainer was from sampler, reference and teacher before the update, on the tokens that it saw."""
    seen = batch.tokens[~batch.tokens.old.isnan()]
    if algorithm.is_supervised or not len(seen.old):
        return {}
    gap = (seen.old - seen.sampler).abs()
    metrics: dict[str, Tensor] = {"mismatch": gap.mean(), "mismatch_max": gap.max()}
    if algorithm.kl_coef:
        metrics["kl"] = kl_estimate(seen.old, seen.old, seen.reference, "k3").mean()
    if batch.lesson:  # the same unbiased estimate, whichever KL is trained on
        segments = [segment for episode in batch.rollout for segment in episode.segments]
        pairs = [pair for segment in segments for pair in zip(segment.logprobs, segment.teacher, strict=True)]
        own, taught = torch.tensor(pairs).unbind(1)
        metrics["teacher_kl"] = (own - taught).mean()
    if algorithm.correction != "none":
        raw, weights = mismatch_ratio(seen, algorithm.correction), mismatch_weights(seen, algorithm)
        metrics |= {
            "correction/raw_max": raw.max(),
            "correction/weight": weights.mean(),
            "correction/changed": (weights != raw).float().mean(),
        }
    return {name: value.item() for name, value in metrics.items()}
