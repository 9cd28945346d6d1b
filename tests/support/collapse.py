"""This is a tiny run that learns, with a fault that makes it collapse at a chosen step."""

import json

import tiny

RATE = 3e-3
SHORT_NUMBER_REWARD = """
def digits(completions, **kwargs):
    return [sum(map(str.isdigit, text[:4])) / 8 + (len(text) < 10) / 2 for text in completions]
"""


def write_recipe(folder, model, **changes):
    settings = {"train__steps": 34, "train__lr": RATE, "rollout__group_size": 8, "rollout__max_tokens": 16}
    path = tiny.write_recipe(folder, model, **settings | changes)
    (folder / "reward.py").write_text(SHORT_NUMBER_REWARD)
    # The rows have no references, since the reward is not about the sum.
    sets = {"train": [(a, 3) for a in range(10)], "heldout": [(a, b) for a in range(8, 18) for b in (5, 6)]}
    for name, pairs in sets.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": f"{a}+{b}=?"}) + "\n" for a, b in pairs))
    return path


def wreck(trainer, at=17):
    """From update `at` on, while the learning rate is RATE, reverse the gradient and corrupt the output layer."""
    step = trainer.learner.step

    def faulty(lr):
        if trainer.state.step + 1 >= at and lr == RATE:
            for gradient in trainer.learner.gradients.values():
                gradient.neg_()
            trainer.learner.masters["lm_head.weight"][:14] = 0
            trainer.learner.masters["lm_head.weight"][14:] *= 3
        return step(lr)

    trainer.learner.step = faulty
