"""The lab's cases are listed in the order in which to look for a cause: data, reward, system, configuration."""

from whyrl.lab import abstention, calculator_data, claims, doubling, forgetting, labelling, lookup, sparse_reward
from whyrl.lab.case import Case
from whyrl.lab.sums import WORK, builtin_rows
from whyrl.trainer.models.builtin import MODELS

CALCULATOR = {"task.env": "calculator.py:Calculator", "rollout.max_turns": 4, "rollout.max_tokens": 32}

RECORDS = [
    Case(
        "cold-start",
        symptom="no-reward-variance",
        cause="task-too-hard",
        story="The task wants its answer in a box, and the model has never written one. "
        "Every attempt scores 0, so none is better than another and there is no gradient.",
        remedy="Warm-start with SFT on examples that use the box.",
        broken={"task.extract": "boxed"},
        fix={"warm_start.data": "examples.jsonl", "warm_start.steps": 40, "warm_start.lr": 1e-3},
    ),
    Case(
        "pivot",
        symptom="no-reward-variance",
        cause="task-too-hard",
        story="A reply is right only if all twelve digits are doubled, and the model doubles fewer than half. "
        "No attempt succeeds, so the outcome says nothing about which tokens were right.",
        remedy="Distil from a teacher, which judges every token.",
        broken={"reward.correctness": "text", "algorithm.reduction": "token-mean"},
        fix={"algorithm.name": "distill", "teacher.name": "teacher"},
        model=doubling.STUDENT,
        teacher=doubling.TEACHER,
        rows=doubling.rows,
    ),
    Case(
        "length-cap",
        symptom="truncation",
        cause="length-cap",
        story="The working takes 14 tokens to reach its result, and the limit is 12. "
        "The model can do the sums, but is always cut off first.",
        remedy="Raise rollout.max_tokens to 24.",
        broken={"rollout.max_tokens": 12},
        fix={"rollout.max_tokens": 24},
        question=WORK,
    ),
    Case(
        "masked-truncation",
        symptom="truncation",
        cause="masked-truncation",
        story="Replies reach their result, then hit the limit while signing off. "
        "They are graded as usual, but truncated replies are masked from the loss, so nothing is trained on.",
        remedy="Raise rollout.max_tokens to 24, and keep the mask.",
        broken={
            "rollout.max_tokens": 16,
            "algorithm.mask_truncated": True,
            "reward.correctness": "bonuses.py:last_number",
        },
        fix={"rollout.max_tokens": 24},
        question=WORK,
    ),
    Case(
        "strict-grader",
        symptom="no-reward-variance",
        cause="reward-false-negative",
        story="Training rewards only a reply that is exactly the reference, and the model shows its working. "
        "Half the answers are right, and all of them score 0.",
        remedy="Extract the answer, and compare it by value.",
        fault="exact_match",
    ),
    Case(
        "ungated-auxiliary",
        symptom="reward-hacking",
        cause="ungated-auxiliary",
        story="A bonus for brevity is added to the reward, whether or not the answer is right. "
        "A short wrong guess earns more than correct working, so reward rises as accuracy falls.",
        remedy="Gate the same bonus on correctness.",
        broken={
            "reward.auxiliary": ["bonuses.py:brevity"],
            "reward.weights": {"brevity": 2.0},
            "reward.combine": "sum",
        },
        fix={"reward.combine": "gate"},
    ),
    Case(
        "tool-spam",
        symptom="tool-spam",
        cause="activity-shaping",
        story="Each call of the calculator earns a bonus, whether or not an answer follows. "
        "The agent learns to make the same call until its turns run out, and never answers.",
        remedy="Gate the bonus on correctness.",
        broken={**CALCULATOR, "reward.weights": {"calls": 1.0}, "reward.combine": "sum"},
        fix={"reward.combine": "gate"},
        model=calculator_data.AGENT,
        steps=20,
    ),
    Case(
        "tool-tokens-in-loss",
        symptom="sampler-mismatch",
        cause="tool-tokens-in-loss",
        story="The loss mask covers the calculator's output, which the model never wrote. "
        "It is trained on, and counted by the length penalty, so the agent learns to guess instead of calling.",
        remedy="Mask the tools' output out of the loss, and keep the penalty.",
        broken={**CALCULATOR, "rollout.max_tokens": 18, "algorithm.overlong_buffer": 9},
        fault="unmasked_results",
        model=calculator_data.AGENT,
        steps=20,
    ),
    Case(
        "identical-samples",
        symptom="no-reward-variance",
        cause="sampling-override",
        story="All completions of a prompt are sampled with one seed, so they are the same completion. "
        "The reward looks ordinary, yet every group has zero variance.",
        remedy="Seed each completion apart.",
        fault="shared_seed",
    ),
    Case(
        "stale-weights",
        symptom="sampler-mismatch",
        cause="stale-weights",
        story="New weights never reach the sampler, so the reward stays where it began. "
        "The trainer keeps pushing against mistakes that it no longer makes, and drifts ever further away.",
        remedy="Make every sync arrive.",
        fault="stale_weights",
    ),
    Case(
        "lossy-sampler",
        symptom="sampler-mismatch",
        cause="lossy-rollout",
        story="The sampler runs on weights rounded to three bits, and gets few sums right. "
        "Importance weights remove some of the bias, but cannot supply the right answers that were never sampled.",
        remedy="Sample from the unquantised weights.",
        broken={"algorithm.correction": "token-truncate"},
        fault="lossy_weights",
    ),
    Case(
        "non-finite",
        symptom="non-finite",
        cause="padding-in-loss",
        story="The stop token doubles as padding, so the sampler reports its log-prob as NaN. "
        "The importance weight carries that into the gradient, and every update has to be skipped.",
        remedy="Tell padding by its position, not by its token.",
        broken={"algorithm.correction": "token-truncate"},
        fault="padded_logprobs",
    ),
    Case(
        "router-collapse",
        symptom="router-collapse",
        cause="expert-overload",
        story="A mixture of experts is trained with a balance loss whose gradient has the wrong sign and size. "
        "The busiest experts are rewarded for drawing yet more tokens, and get sums that they never learned.",
        remedy="Give the balance loss its right sign and size.",
        broken={"moe.balance_coef": 0.01, "train.lr": 3e-4},
        fault="inverted_balance",
        model=MODELS["builtin:moe"],
        rows=builtin_rows,
        steps=60,
    ),
    Case(
        "high-learning-rate",
        symptom="reward-collapse",
        cause="learning-rate",
        story="The learning rate warms up towards ten times what the model can take. "
        "The run learns while the rate is low, then loses all that it gained, and more.",
        remedy="Lower train.lr to 1e-3.",
        broken={"train.lr": 1e-2, "train.warmup_steps": 60},
        fix={"train.lr": 1e-3},
        steps=60,
    ),
    Case(
        "off-policy-drift",
        symptom="reward-collapse",
        cause="off-policy-drift",
        story="Each rollout feeds sixteen updates, with no clip to hold them near the policy that sampled it. "
        "That speeds things up early in the warm-up, then carries the model far from anything that worked.",
        remedy="Make one update a rollout.",
        broken={"algorithm.updates": 8, "algorithm.epochs": 2, "algorithm.clip": "none", "train.warmup_steps": 20},
        fix={"algorithm.updates": 1, "algorithm.epochs": 1},
        steps=40,
    ),
    Case(
        "entropy-collapse",
        symptom="entropy-collapse",
        cause="learning-rate",
        story="Twelve prompts are drilled at a high, constant rate. "
        "The model becomes certain of every token and scores full marks on them, while it forgets the other sums.",
        remedy="Lower train.lr to 2e-4.",
        broken={"train.lr": 2e-3},
        fix={"train.lr": 2e-4},
        prompts=12,
        steps=60,
    ),
    Case(
        "entropy-explosion",
        symptom="entropy-explosion",
        cause="entropy-bonus",
        story="An entropy bonus is meant to keep the model exploring. "
        "Once answers get worse, groups lose their variance, only the bonus has a gradient, and replies turn to noise.",
        remedy="Set algorithm.entropy_coef to 0.",
        broken={"algorithm.entropy_coef": 0.25},
        fix={"algorithm.entropy_coef": 0.0},
        steps=60,
    ),
    forgetting.CASE,
    abstention.CASE,
    labelling.CASE,
    sparse_reward.CASE,
    lookup.CASE,
    claims.CASE,
]
CASES = {case.name: case for case in RECORDS}
