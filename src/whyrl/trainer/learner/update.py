"""The policy update: from scored episodes to new weights.

Every rank calls `train_step`. A minibatch is the episodes of one optimizer step, and a micro-batch is those of one
forward pass. Both are lists of indices into `Batch.episodes`.
"""

from statistics import fmean

import torch
from torch import Tensor

from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import AlgorithmConfig
from whyrl.rewards.adapters import gated
from whyrl.rewards.scoring import CORRECT
from whyrl.trainer.inference.sampler import derive_seed
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.optimizer import learning_rate
from whyrl.trainer.learner.routing import StepRouting
from whyrl.trainer.models.logprobs import LogitStatistic, entropy
from whyrl.trainer.objectives import losses
from whyrl.trainer.objectives.advantages import decoupled_advantages, group_advantages, turn_advantages
from whyrl.trainer.objectives.mismatch import LogprobGap
from whyrl.trainer.rollout.episode import Episode

COVARIANCE_CLIPS = ("clip-cov", "kl-cov")  # these select tokens over a whole minibatch


def train_step(learner: Learner, episodes: list[Episode], recipe: Recipe, step: int) -> dict[str, float]:
    """Turn the rewards of rank 0's episodes into advantages, and take the optimizer steps on the loss."""
    with learner.together("train_step", recipe, step):
        batch = build_batch(learner, learner.broadcast_episodes(episodes), recipe)
        compute_advantages(batch, recipe)
        batch.record_advantages()
        return update_policy(learner, batch, recipe, step, learning_rate(recipe.train, step))


def build_batch(learner: Learner, episodes: list[Episode], recipe: Recipe) -> Batch:
    """Flatten the episodes into per-token tensors, and add the reference's and the teacher's log-probs."""
    algorithm = recipe.algorithm
    temperature = 1.0 if algorithm.is_supervised else recipe.rollout.temperature
    # If dynamic sampling kept nothing, one group stays for the comparison with the sampler. It is not trained on.
    kept = [episode for episode in episodes if episode.kept] or episodes[: recipe.rollout.group_size]
    batch = Batch.of(kept, temperature, recipe.train.micro_batch_tokens)
    batch.all_episodes = episodes
    if algorithm.is_supervised:
        return batch

    if algorithm.kl_coef:
        with learner.with_weights(learner.reference):
            batch.tokens.ref_logprobs = batch.logprobs(learner.policy)
        if algorithm.kl_in == "reward":  # then the advantages depend on these
            batch.record_old(torch.arange(len(batch.tokens.episode)), batch.measure(learner.policy, as_sampled=True))
    if learner.teacher:
        learner.teacher.score(batch)
        kept_ids = set(map(id, kept))
        if dropped := [episode for episode in episodes if episode.length and id(episode) not in kept_ids]:
            learner.teacher.score(Batch.of(dropped, temperature, recipe.train.micro_batch_tokens))  # for `teacher_kl`
    return batch


def compute_advantages(batch: Batch, recipe: Recipe) -> None:
    """Set each token's advantage, from the rewards and from any KL term that acts as a reward."""
    algorithm, tokens = recipe.algorithm, batch.tokens
    if algorithm.is_supervised:
        tokens.advantage.fill_(1.0)
        return

    rewards = torch.tensor([torch.nan if e.reward is None else e.reward for e in batch.episodes], dtype=torch.float64)
    if algorithm.kl_coef and algorithm.kl_in == "reward":
        old = tokens.old_untruncated
        kl = losses.kl_estimate(old, old, tokens.ref_logprobs, algorithm.kl_estimator)
        rewards.index_add_(0, tokens.episode, kl.double(), alpha=-algorithm.kl_coef)
    if recipe.reward.normalize:
        tokens.advantage = normalized_advantages(batch.episodes, recipe)[tokens.episode]
    elif not algorithm.is_teacher_only:
        tokens.advantage = token_advantages(batch, rewards, algorithm.baseline)
    if batch.has_teacher and recipe.teacher.kl == "sampled":
        teacher_kl = tokens.rollout_logprobs - batch.teacher_outputs["logprobs"]
        tokens.advantage -= recipe.teacher.coef * teacher_kl


def update_policy(learner: Learner, batch: Batch, recipe: Recipe, step: int, lr: float) -> dict[str, float]:
    """Take one optimizer step for each minibatch in each epoch, and return the step's metrics."""
    algorithm = recipe.algorithm
    # Skip minibatches with no gradient: Adam's momentum would still move the weights.
    minibatches = [each for each in split_minibatches(batch, algorithm) if episodes_with_gradient(batch, each, recipe)]
    for minibatch in minibatches:
        batch.set_loss_weights(minibatch, algorithm.reduction, recipe.rollout.max_tokens)
    routing = StepRouting(learner.policy, batch, recipe, step) if learner.policy.routers else None  # MoE only
    record_old_logprobs(learner, batch, minibatches, recipe)

    results = []
    for number, minibatch in enumerate(minibatches * algorithm.epochs):
        if routing:
            routing.before_minibatch(minibatch)
        seed = derive_seed(recipe.seed, "covariance", step, number)
        result = forward_backward(learner, batch, minibatch, recipe, seed, is_first=number == 0)
        result["grad_norm"] = optimizer_step(learner, recipe, lr)
        results.append(result)
    metrics = {"lr": lr} | reduce_metrics(results) | kl_metrics(batch, algorithm)
    return metrics | routing.finish() if routing else metrics


def forward_backward(
    learner: Learner, batch: Batch, minibatch: list[int], recipe: Recipe, seed: int, is_first: bool
) -> dict[str, float]:
    """Accumulate a minibatch's gradient over its micro-batches. The first also records its own old log-probs."""
    algorithm, tokens, minibatch_indices = recipe.algorithm, batch.tokens, batch.token_indices(minibatch)
    if algorithm.clip in COVARIANCE_CLIPS:
        outputs = batch.measure(learner.policy, minibatch, as_sampled=True)
        if is_first:
            batch.record_old(minibatch_indices, outputs)
        logprobs, generator = outputs["logprobs"], torch.Generator().manual_seed(seed)
        selected = losses.select_covariance_tokens(logprobs, tokens[minibatch_indices], algorithm, generator)
        tokens.cov_selected[minibatch_indices] = selected

    total_loss, clipped, ratio_max, local_episodes = 0.0, 0, 0.0, list[int]()
    for microbatch in batch.local_microbatches(learner.policy, episodes_with_gradient(batch, minibatch, recipe)):
        indices = batch.token_indices(microbatch)
        statistics = logit_statistics(learner, batch, indices, algorithm)
        outputs = batch.forward(learner.policy, microbatch, statistics, as_sampled=True)
        logprobs = outputs["logprobs"]
        if is_first:
            batch.record_old(indices, outputs)
        inputs = tokens[indices].to(logprobs.device)
        loss = losses.compute_loss(logprobs, outputs.get("entropy"), inputs, algorithm, outputs.get("log_mass", 0.0))
        if "teacher_kl" in outputs:
            loss = loss + recipe.teacher.coef * (inputs.loss_weight * outputs["teacher_kl"]).sum()
        if "balance" in outputs:
            loss = loss + outputs["balance"].sum()
        loss.backward()

        total_loss += loss.item()
        clipped += int(losses.is_clipped(logprobs.detach(), inputs, algorithm).sum())
        ratio_max = max(ratio_max, losses.importance_ratio(logprobs.detach(), inputs, algorithm.ratio).max().item())
        local_episodes += microbatch

    # Every rank ends with the same batch and the same metrics, and so takes the same branches.
    local = batch.token_indices(local_episodes)
    for indices, outputs in learner.policy.all_gather_object((local, batch.old_outputs(local))):
        batch.record_old(indices, outputs)
    totals, counts, ratios = zip(*learner.policy.all_gather_object((total_loss, clipped, ratio_max)), strict=True)
    metrics = {"loss": sum(totals)}
    if algorithm.updates * algorithm.epochs > 1:
        metrics |= {"clip_fraction": sum(counts) / len(minibatch_indices), "ratio_max": max(ratios)}
    if algorithm.clip in COVARIANCE_CLIPS:
        metrics["cov_tokens"] = tokens.cov_selected[minibatch_indices].sum().item()
    return metrics


def optimizer_step(learner: Learner, recipe: Recipe, lr: float) -> float:
    """Apply the gradient under this step's recipe, which a rollback may have changed. Return its unclipped norm."""
    learner.set_hyperparameters(recipe.train)
    return learner.step(lr)


def token_advantages(batch: Batch, rewards: Tensor, baseline: str) -> Tensor:  # [episodes] -> [tokens]
    """Give each token the advantage of its episode, or that of its turn if turns have rewards of their own."""
    episodes, groups = batch.episodes, torch.tensor([episode.group for episode in batch.episodes])
    if not any(any(episode.turn_rewards) for episode in episodes):
        return group_advantages(rewards, groups, baseline)[batch.tokens.episode]
    max_turns = max(len(episode.turns) for episode in episodes)
    turn_rewards, withheld = (
        torch.tensor([row + [0.0] * (max_turns - len(row)) for row in rows], dtype=torch.float64)
        for rows in ([episode.turn_rewards for episode in episodes], [episode.withheld for episode in episodes])
    )
    token_turns = [turn for episode in episodes for turn, length in enumerate(episode.turns) for _ in range(length)]
    by_turn = turn_advantages(rewards, turn_rewards, groups, baseline, withheld)
    return by_turn[batch.tokens.episode, torch.tensor(token_turns)]


def normalized_advantages(episodes: list[Episode], recipe: Recipe) -> Tensor:  # [episodes]
    """Return the advantages under `reward.normalize`. A gated component is normalised as the gate leaves it."""
    ungated = {CORRECT: 1.0, "turns": 1.0, "overlong": 1.0}
    ungated |= {"verifier": recipe.verifier.weight} if recipe.verifier.weight else {}
    names = list(dict.fromkeys([CORRECT, *(name for episode in episodes for name in episode.rewards)]))

    def component(episode: Episode, name: str) -> float:
        value, correct = episode.rewards.get(name), episode.rewards.get(CORRECT)
        if value is None or correct is None:
            return torch.nan
        return value if name in ungated or recipe.reward.combine == "sum" else (gated(correct, value) or 0.0) - correct

    return decoupled_advantages(
        torch.tensor([[component(episode, name) for name in names] for episode in episodes], dtype=torch.float64),
        torch.tensor([(ungated | recipe.reward.weights).get(name, 1.0) for name in names]),
        torch.tensor([episode.reward is not None for episode in episodes]),
        torch.tensor([episode.group for episode in episodes]),
    )


def split_minibatches(batch: Batch, algorithm: AlgorithmConfig) -> list[list[int]]:
    """Assign whole groups to minibatches, round robin. An episode that is left out counts in no denominator."""
    groups: dict[int, list[int]] = {}
    for index, episode in enumerate(batch.episodes):
        is_unscored = episode.reward is None if algorithm.uses_reward else episode.stop == "fault"
        is_masked = algorithm.mask_truncated and episode.truncated
        if episode.kept and episode.length and not is_unscored and not is_masked:
            groups.setdefault(episode.group, []).append(index)
    assigned = [list(groups.values())[start :: algorithm.updates] for start in range(algorithm.updates)]
    return [[index for group in minibatch for index in group] for minibatch in assigned if minibatch]


def episodes_with_gradient(batch: Batch, minibatch: list[int], recipe: Recipe) -> list[int]:
    """Return the episodes that can have a gradient. The others, such as zero-variance groups, skip the model."""
    algorithm = recipe.algorithm
    has_kl_loss = algorithm.kl_coef and algorithm.kl_in == "loss"
    if batch.has_teacher or has_kl_loss or algorithm.entropy_coef or recipe.moe.balance_coef:
        return minibatch
    has_gradient = batch.tokens.advantage != 0
    if algorithm.clip == "kl-cov":
        has_gradient |= batch.tokens.cov_selected
    episodes = set(batch.tokens.episode[has_gradient].tolist())
    return [index for index in minibatch if index in episodes]


def record_old_logprobs(learner: Learner, batch: Batch, minibatches: list[list[int]], recipe: Recipe) -> None:
    """Score every minibatch but the first, which records its own: a single minibatch then needs no extra pass."""
    subsets = minibatches[1:]
    if recipe.algorithm.clip not in COVARIANCE_CLIPS:  # those rank every token, with or without an advantage
        subsets = [episodes_with_gradient(batch, minibatch, recipe) for minibatch in subsets]
    if not minibatches:  # nothing will be trained, but one group is still compared with the sampler
        subsets = [list(range(min(len(batch.episodes), recipe.rollout.group_size)))]
    for subset in subsets:
        batch.record_old(batch.token_indices(subset), batch.measure(learner.policy, subset, as_sampled=True))


def logit_statistics(
    learner: Learner, batch: Batch, indices: Tensor, algorithm: AlgorithmConfig
) -> list[LogitStatistic]:
    """Return what the loss needs from the distribution over the whole vocabulary, at the tokens `indices`."""
    statistics: list[LogitStatistic] = [entropy] if algorithm.entropy_coef else []
    if batch.has_teacher and learner.teacher and learner.teacher.kl != "sampled":
        statistics.append(learner.teacher.kl_statistic(batch, indices))
    return statistics


def reduce_metrics(results: list[dict[str, float]]) -> dict[str, float]:
    """Combine the metrics of a step's minibatches."""
    results = results or [{"loss": 0.0, "grad_norm": 0.0}]
    return {key: (max if key == "ratio_max" else fmean)([result[key] for result in results]) for key in results[0]}


def kl_metrics(batch: Batch, algorithm: AlgorithmConfig) -> dict[str, float]:
    """Measure how far the policy was from the sampler, the reference and the teacher before the update."""
    tokens = batch.tokens[~batch.tokens.old_logprobs.isnan()]  # those that went through the model
    if algorithm.is_supervised or not len(tokens.episode):
        return {}
    metrics = LogprobGap(tokens.old_logprobs, tokens.rollout_logprobs).metrics()
    if algorithm.kl_coef:
        kl = losses.kl_estimate(tokens.old_untruncated, tokens.old_untruncated, tokens.ref_logprobs, "k3")
        metrics["kl"] = kl.mean().item()
    if batch.has_teacher:  # the same unbiased estimate, whichever KL is trained on
        segments = [segment for episode in batch.all_episodes for segment in episode.segments]
        pairs = [pair for segment in segments for pair in zip(segment.logprobs, segment.teacher, strict=True)]
        student, teacher = torch.tensor(pairs).unbind(1)
        metrics["teacher_kl"] = (student - teacher).mean().item()
    if algorithm.correction != "none":
        ratio, weights = losses.mismatch_ratio(tokens, algorithm.correction), losses.mismatch_weights(tokens, algorithm)
        metrics["correction/raw_max"] = ratio.max().item()
        metrics["correction/weight"] = weights.mean().item()
        metrics["correction/changed"] = (weights != ratio).float().mean().item()
    return metrics
