"""Whole runs on a mixture of experts."""

import random
import re
from dataclasses import replace

import pytest
import tiny
import torch
from learner_trials import train
from moe_trials import hf_model
from runs_on_disk import assert_same_run, log, run

from whyrl import InputError
from whyrl.doctor.logs import read
from whyrl.envs import sums
from whyrl.trainer.models import builtin
from whyrl.trainer.models.loading import find_model


@pytest.mark.parametrize("tuning", [{"moe__freeze_router": True}, {"model__lora_rank": 2}], ids=["frozen", "lora"])
def test_a_resumed_run_is_exact_with_every_option_on(tiny_model, tmp_path, tuning):
    settings = {"moe__jitter": 0.3, "moe__balance_coef": 0.1, "moe__replay": True, "algorithm__name": "gspo"}
    warm = {"warm_start__data": "train.jsonl", "warm_start__steps": 1, "warm_start__batch_size": 2}
    recipe = tiny.write_recipe(tmp_path, tiny_model("granitemoe"), train__steps=2, **settings | warm | tuning)
    run(recipe, tmp_path / "whole")
    run(recipe, tmp_path / "parts", "train.steps=1")
    run(recipe, tmp_path / "parts", resume=True)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_the_gradient_is_the_same_every_time_on_several_threads(tmp_path):
    folder = tiny.save_model(tmp_path, "mixtral", num_local_experts=8, num_experts_per_tok=6, num_hidden_layers=1)
    draw, threads = random.Random(0), torch.get_num_threads()
    episodes = [tiny.episode([0], draw.choices(range(4, 40), k=100), reward=n % 2) for n in range(6)]
    torch.set_num_threads(2)
    try:
        first, second = (train(*tiny.learner_for(folder), episodes)[0][0].gradient for _ in range(2))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(first, second)
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_recipe_builds_its_model_logs_routing_and_exports(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(builtin.MODELS, "builtin:moe", replace(builtin.MODELS["builtin:moe"], steps=20))
    run("moe", tmp_path / "run", "train.steps=2", "rollout.prompts=4", "eval.limit=2")
    assert all({"router/flips", "layer/1/router/entropy"} <= row.keys() for row in log(tmp_path / "run")[1:])
    assert "router/entropy" in read(tmp_path / "run")[0].signals
    assert type(hf_model(tmp_path / "run" / "model")).__name__ == "MixtralForCausalLM"


def test_the_built_in_model_never_sees_a_held_out_sum():
    seen = {
        re.search(r"What is .*?\?", text)[0] for text in builtin.worked_sums(random.Random(0), len(sums.rows("train")))
    }
    assert seen == {row.values["prompt"] for row in sums.rows("train")}
    assert seen.isdisjoint(row.values["prompt"] for row in sums.rows("test"))


def test_an_unknown_built_in_model_is_refused():
    with pytest.raises(InputError, match="There is: builtin:moe"):
        find_model("builtin:mo")
