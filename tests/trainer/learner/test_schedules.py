"""The learning rate against transformers' and verl's schedules, and Adam's settings against its formula."""

import pytest
import tiny
import torch
from transformers import TrainingArguments, get_scheduler

from whyrl.recipe.sections import TrainConfig
from whyrl.trainer.learner.optimizer import learning_rate

SCHEDULES = [
    ({"schedule": "constant"}, "constant_with_warmup", {}),
    ({"schedule": "linear"}, "linear", {}),
    ({"schedule": "linear", "min_lr_ratio": 0.25}, "polynomial", {"lr_end": 0.5}),
    ({"schedule": "cosine"}, "cosine", {}),
    ({"schedule": "cosine", "min_lr_ratio": 0.1}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
]


@pytest.mark.parametrize("ratio", [0.0, 0.03, 0.25])
@pytest.mark.parametrize(("settings", "name", "options"), SCHEDULES)
def test_every_step_has_the_rate_that_transformers_gives_it(settings, name, options, ratio):
    train = TrainConfig(steps=37, lr=2.0, warmup_ratio=ratio, warmup_from_zero=True, **settings)
    warmup = TrainingArguments.get_warmup_steps(type("Arguments", (), {"warmup_steps": ratio}), 37)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler = get_scheduler(name, optimizer, warmup, 37, options)
    for step in range(1, 38):
        assert learning_rate(train, step) == pytest.approx(scheduler.get_last_lr()[0], abs=1e-12)
        optimizer.step()
        scheduler.step()


def test_a_floored_cosine_has_the_rates_that_verl_gives_it():
    train = TrainConfig(steps=7, lr=1.0, schedule="cosine", min_lr_ratio=0.1, warmup_steps=2, warmup_from_zero=True)
    from_verl = [0.0, 0.5, 1.0, 0.914058, 0.689058, 0.410942, 0.185942]  # by 0.9.1's `get_cosine_schedule_with_warmup`
    assert [learning_rate(train, step) for step in range(1, 8)] == pytest.approx(from_verl, abs=1e-6)


@pytest.mark.parametrize("learner", [{}, {"learner__optimizer": "adamw-8bit"}, {"learner__offload": True}])
def test_adam_takes_its_betas_and_its_epsilon(tiny_model, learner):
    settings = {"train__adam_beta1": 0.5, "train__adam_beta2": 0.75, "train__adam_epsilon": 0.01}
    device = {"model__device": "auto"} if "learner__offload" in learner else {}
    trained, _ = tiny.learner_for(tiny_model(), train__max_grad_norm=1e9, **settings | learner | device)
    before = {name: master.clone() for name, master in trained.masters.items()}
    for gradient in (0.01, 0.03):
        trained.gradients |= {name: torch.full_like(w, gradient).float() for name, w in trained.weights.items()}
        trained.step(0.1)
    mean, square = (0.25 * 0.01 + 0.5 * 0.03) / 0.75, (0.1875 * 0.01**2 + 0.25 * 0.03**2) / (1 - 0.75**2)
    expected = 0.1 * (0.5 + mean / (square**0.5 + 0.01))
    for name, master in trained.masters.items():
        assert (before[name] - master).mean().item() == pytest.approx(expected, rel=1e-3), name
