import shutil

import pytest
import tiny
from runs_on_disk import run, scripted_doctor
from torch.testing import assert_close
from vllm_trials import logged

import whyrl
from whyrl.errors import InputError
from whyrl.recipe.load import load_recipe
from whyrl.runs.folder import RunFolder
from whyrl.runs.records import read_interventions
from whyrl.trainer.guard.guard import Guard
from whyrl.trainer.preflight import full_check
from whyrl.trainer.setup import build_setup


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), "qwen3")


def recipe_for(folder, student, teacher, **changes):
    distill = {"algorithm__name": "distill", "teacher__name": str(teacher), "teacher__kl": "sampled", "train__steps": 2}
    return tiny.write_recipe(folder, student, **distill | changes)


@pytest.mark.parametrize("kl", [{}, {"teacher__kl": "top-k", "teacher__top_k": 5}])
def test_a_served_teacher_teaches_as_a_loaded_one(tmp_path, tiny_model, teacher, serve, kl):
    weightless = shutil.copytree(teacher, tmp_path / teacher.name, ignore=shutil.ignore_patterns("*.safetensors"))
    whyrl.train(recipe_for(tmp_path, tiny_model(), teacher, **kl), tmp_path / "loaded")
    whyrl.train(
        recipe_for(tmp_path, tiny_model(), weightless, teacher__url=serve(teacher).url, **kl), tmp_path / "served"
    )
    for key in ("teacher_kl", "grad_norm"):
        assert_close(logged(tmp_path / "served", key), logged(tmp_path / "loaded", key), rtol=1e-3, atol=0)


def test_the_check_measures_a_served_teacher_like_a_loaded_one(tmp_path, tiny_model, teacher, serve):
    loaded, served = (
        full_check.check(load_recipe(recipe_for(tmp_path, tiny_model(), teacher, teacher__url=url)), prompts=4).teacher
        for url in ("", serve(teacher).url)
    )
    assert served.contest == loaded.contest and served.kl.mean == pytest.approx(loaded.kl.mean, rel=1e-4)


def test_a_server_that_cannot_teach_is_refused_before_any_weights_load(
    tmp_path, tiny_model, byte_model, teacher, serve
):
    impostor = shutil.copytree(byte_model, tmp_path / teacher.name)
    for server, changes, message in [
        (serve(), {}, "--served-model-name"),
        (serve(impostor), {}, "another vocabulary"),
        (serve(teacher, context=16), {}, "--max-model-len"),
        (serve(teacher, mode="raw_logits"), {}, "logits for log-probs"),
        (serve(teacher), {"teacher__kl": "top-k"}, "--max-logprobs 32"),
        (serve(teacher), {"model__chat_template": "none"}, "another chat template"),
    ]:
        with pytest.raises(InputError, match=message):
            build_setup(load_recipe(recipe_for(tmp_path, tiny_model(), teacher, teacher__url=server.url, **changes)))


@pytest.mark.parametrize("short", ["teacher", "teacher's server", "sampler's server"])
def test_the_guard_raises_no_cap_past_a_context(tmp_path, tiny_model, teacher, serve, monkeypatch, short):
    """The scripted doctor wants 16 tokens in place of 8. That context has room for 12."""
    monkeypatch.setattr(Guard, "diagnose", Guard.diagnose)  # restored afterwards
    recipe = recipe_for(tmp_path, tiny_model(), teacher, train__steps=4, rollout__prompts=1, guard__mode="recover")
    context = build_setup(load_recipe(recipe)).longest_prompt + 12
    if short == "teacher":
        changes = [f"teacher.name={tiny.save_model(tmp_path / 'short', max_position_embeddings=context)}"]
    elif short == "teacher's server":
        changes = [f"teacher.url={serve(teacher, context=context).url}"]
    else:
        changes = ["sampler.engine=vllm", f"vllm.urls={serve(context=context).url}"]
    assert run(recipe, tmp_path / "run", "guard.max_recoveries=2", *changes, fault=scripted_doctor).halted
    assert not any("rollout.max_tokens" in each.after for each in read_interventions(RunFolder(tmp_path / "run")))


def test_a_teacher_that_dies_ends_the_run_with_its_address(tmp_path, tiny_model, teacher, serve):
    server = serve(teacher)
    server.hooks["/v1/completions"] = lambda _: setattr(server, "is_dead", len(server.bodies()) > 5)
    with pytest.raises(InputError, match=f"The teacher at {server.url} cannot be reached.*--resume"):
        whyrl.train(recipe_for(tmp_path, tiny_model(), teacher, teacher__url=server.url), tmp_path / "run")
