"""These tests combine features. Each must show in the metrics, and a run that lost its last steps resumes exactly."""

import shutil
from contextlib import ExitStack
from itertools import combinations

import pytest
import tiny
import torch
from devices import CUDA
from runs_on_disk import assert_same_run, forked_rank, let_ranks_share_a_gpu, log, run
from verifier_server import serving, verdict
from vllm_stand_in import StandIn

from whyrl.doctor.diagnosis import Diagnosis, Finding, RankedCause
from whyrl.errors import InputError
from whyrl.recipe.load import build_recipe
from whyrl.recipe.presets import PRESETS
from whyrl.runs.folder import RunFolder
from whyrl.trainer.guard.guard import Guard
from whyrl.trainer.verifier.agreement import Agreement

ENVIRONMENT = """
from whyrl.envs import Environment

class Digits(Environment):
    def respond(self, messages):
        return "?"
    def turn_reward(self, messages):
        return 0.1 * any(letter.isdigit() for letter in messages[-2]["content"])
    def reward(self, messages):
        return sum(letter.isdigit() for m in messages if m["role"] == "assistant" for letter in m["content"]) / 8
"""
SMALL = {"train__steps": 4, "train__checkpoint_every": 2, "eval__limit": 1}
SMALL |= {"rollout__prompts": 2, "rollout__group_size": 3, "rollout__max_tokens": 6}
TEACHER, URL = {"teacher__name": "teacher"}, "http://127.0.0.1:1"  # `prepare_recipe` replaces these placeholders.
TOP_K = TEACHER | {"teacher__kl": "top-k", "teacher__top_k": 4}
# Each feature has its settings, and a metric that is above 0 in some step only if the feature took effect.
FEATURES = {name: ({"algorithm__name": name}, "grad_norm") for name in PRESETS} | {
    "turns": (
        {"task__env": "env.py:Digits", "reward__correctness": "env", "rollout__max_context": 64},
        "reward/turns",
    ),
    "sharded": ({"parallel__devices": 2}, "grad_norm"),
    "lora": ({"model__lora_rank": 2}, "grad_norm"),
    "qlora": ({"model__lora_rank": 2, "learner__quantization": "nf4"}, "grad_norm"),
    "teacher": (TEACHER, "teacher_kl"),
    "top-k-teacher": (TOP_K, "teacher_kl"),
    "sampled-teacher": (TEACHER | {"teacher__kl": "sampled"}, "teacher_kl"),
    "served-teacher": (TOP_K | {"teacher__url": URL}, "teacher_kl"),
    "warm-start": ({"warm_start__data": "train.jsonl", "warm_start__steps": 1, "warm_start__batch_size": 2}, "lr"),
    "replay": ({"moe__replay": True}, "router/entropy"),
    "steering": ({"moe__replay": True, "moe__jitter": 0.1, "moe__balance_coef": 0.01}, "router/entropy"),
    "recover": ({"guard__mode": "recover"}, "kl"),
    "overlap": ({"sampler__max_staleness": 1}, "staleness"),
    "int8": ({"sampler__quantization": "int8", "sampler__max_kl": 5.0}, "mismatch"),
    "vllm": ({"sampler__engine": "vllm", "vllm__urls": [URL], "sampler__max_kl": 5.0}, "mismatch"),
    "dynamic": ({"algorithm__sampling": "dynamic", "algorithm__sampling_rounds": 2}, "grad_norm"),
    "kl": ({"algorithm__kl_coef": 0.1}, "kl"),
    "kl-in-reward": ({"algorithm__kl_coef": 0.1, "algorithm__kl_in": "reward"}, "kl"),
    "verifier": ({"verifier__name": "judge", "verifier__url": URL, "verifier__weight": 0.5}, "reward/verifier"),
    "drift": ({"drift__every": 2, "drift__tokens": 16}, "drift/kl"),
    "bf16": ({"model__precision": "bf16"}, "grad_norm"),
    "fp8": ({"learner__fp8": True}, "grad_norm"),
    "8-bit-adam": ({"learner__optimizer": "adamw-8bit"}, "grad_norm"),
    "recompute": ({"model__gradient_checkpointing": True}, "grad_norm"),
}


def settings_of(names):
    return SMALL | {key: value for name in names for key, value in FEATURES[name][0].items()}


def diagnose_broken_once(guard, run):
    """Stand in for the doctor, and cause one rollback to step 2, which adds a KL term."""
    is_broken = log(guard.folder.path)[-1]["step"] == 4 and not guard.folder.abandoned(1).path.exists()
    found = [Finding("reward-collapse", "critical", 3, "")] * is_broken
    causes = [RankedCause("weak-kl-anchor", "", "", "", probability=0.9)]
    return Diagnosis("run", "whyrl", "broken", "rollback", 2, "", [], {}, found, [], causes=causes)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Save models with many stop tokens, so that a few tokens make several turns."""
    folder, stops = tmp_path_factory.mktemp("models"), [tiny.EOS, *range(30, 40)]
    return {name: tiny.save_model(folder / name, name, eos_token_id=stops) for name in ("llama", "qwen3", "qwen3_moe")}


@pytest.fixture
def prepare_recipe(tmp_path, models, monkeypatch):
    """Yield a function that starts the servers that the named features need, and returns their recipe file."""
    monkeypatch.setattr("whyrl.trainer.fsdp.world.child", forked_rank)
    let_ranks_share_a_gpu(monkeypatch.setattr)
    monkeypatch.setattr(Guard, "diagnose", diagnose_broken_once)
    monkeypatch.setattr("whyrl.trainer.preflight.logprob_parity.PROMPTS", 2)
    monkeypatch.setattr("whyrl.trainer.build.PROBE_TEXTS", 1)
    monkeypatch.setattr("whyrl.trainer.preflight.gates.GROUPS", 1)
    monkeypatch.setattr("whyrl.trainer.launch.write_reports", lambda *_: None)

    def prepare_recipe(names, device):
        def serve(model):
            server = servers.enter_context(StandIn(model, torch.bfloat16 if "bf16" in names else torch.float32))
            servers.callback(server.shutdown)
            return server.url

        settings = settings_of(names) | {"model__device": device}
        model = models["qwen3_moe" if "moe__replay" in settings else "llama"]
        if "teacher__name" in settings:
            settings["teacher__name"] = str(models["qwen3"])
        if "served-teacher" in names:
            settings["teacher__url"] = serve(models["qwen3"])
        if "vllm" in names:
            settings["vllm__urls"] = [serve(model)]
        if "verifier" in names:
            judge = servers.enter_context(serving(monkeypatch))
            judge.answer = lambda prompt: verdict(sum(map(str.isdigit, prompt)) / 40)
            monkeypatch.setattr(Agreement, "beats_chance", True)  # So small a trial could not show it.
            settings |= judge.settings | {"verifier__per": "turn" if "turns" in names else "episode"}
        (tmp_path / "env.py").write_text(ENVIRONMENT)
        return tiny.write_recipe(tmp_path, model, **settings)

    with ExitStack() as servers:
        yield prepare_recipe


@pytest.mark.parametrize(
    "features",
    [
        "gspo turns sharded lora steering recover kl-in-reward verifier",
        "distill teacher turns warm-start replay overlap recover recompute bf16",
        "dapo sampled-teacher qlora 8-bit-adam replay kl drift recover verifier overlap",
        "cispo served-teacher vllm lora dynamic warm-start recover",
    ],
)
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_features_work_together(prepare_recipe, tmp_path, features, device):
    names = features.split()
    recipe, uninterrupted, resumed = prepare_recipe(names, device), tmp_path / "whole", tmp_path / "cut"
    assert run(recipe, uninterrupted).rollbacks == ("recover" in names)
    for name in names:
        assert any(row.get(FEATURES[name][1], 0) > 0 for row in log(uninterrupted)), name

    shutil.copytree(uninterrupted, resumed)
    for lost in (RunFolder(resumed).checkpoint(4), RunFolder(resumed).model):
        shutil.rmtree(lost)
    run(recipe, resumed, resume=True)
    if device == "cpu":
        assert_same_run(resumed, uninterrupted)
    else:  # The backward pass adds in a varying order, so only the first rollout after the checkpoint must be equal.
        assert len(log(resumed)) == len(log(uninterrupted))
        assert log(resumed)[3]["reward"] == log(uninterrupted)[3]["reward"]


def test_only_the_pairs_that_the_docs_list_are_refused():
    def is_refused(pair):
        try:
            build_recipe(tiny.tables("model", **settings_of(["teacher"] * ("distill" in pair) + [*pair])), "test")
        except InputError:
            return True
        return False

    # Two features that give one key different values cannot be combined, so they are left out.
    pairs = [(a, b) for a, b in combinations(FEATURES, 2) if settings_of([a, b]) == settings_of([b, a])]
    refused = set(filter(is_refused, pairs))
    teachers = ("teacher", "top-k-teacher", "sampled-teacher", "served-teacher")
    sampling = ("replay", "steering", "overlap", "int8", "vllm", "dynamic", "verifier")
    assert refused == {
        *(("sft", name) for name in (*teachers, *sampling, "warm-start", "recover", "kl", "kl-in-reward")),
        *(("distill", name) for name in ("dynamic", "kl-in-reward", "verifier")),
        *(("sharded", name) for name in ("qlora", "8-bit-adam")),
        *(("qlora", name) for name in ("int8", "fp8")),
        ("int8", "vllm"),
    }
