"""`whyrl probe`, from the command line to the page in a browser."""

import gc
import json
import shutil
import weakref

import pytest
import scripted
import tiny
import torch
from runs_on_disk import run
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.errors import InputError
from whyrl.evaluation.probes import forks, probe
from whyrl.runs.folder import read_lines
from whyrl.trainer.inference.local import LocalSampler

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = "</script><img src=x onerror=alert(1)>[red]\x1b[2J"
HAS_DIGIT = "def digits(completions, **kwargs):\n    return [float(str(text)[:2].isdigit()) for text in completions]\n"
ENVIRONMENT = """
from whyrl.envs import Environment

class Again(Environment):
    def respond(self, messages):
        return "more"
    def reward(self, messages):
        return float(len(messages) > 2)
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(forks, "RESAMPLES", 50)


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """A probe collects garbage before each model, which would otherwise walk all that the suite has imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def call(*arguments, command="probe"):
    return CliRunner().invoke(app, [command, *map(str, arguments)], catch_exceptions=False)


def probed(*arguments):
    return json.loads(call(*arguments, "--json").stdout)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("probe")
    recipe = tiny.write_recipe(folder, tiny_model(), task__system_prompt="add", train__lr=0.01, seed=3)
    (folder / "reward.py").write_text(HAS_DIGIT)
    run(recipe, folder / "run")
    return folder / "run"


def changed(base, folder, change):
    shutil.copytree(base, folder)
    torch.manual_seed(0)
    weights = {name: change(weight) for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    return folder


def test_a_run_is_probed_by_its_own_recipe(trained, tiny_model):
    found = probed(trained, "--samples", 8)
    assert (found["base"], found["trained"]) == (str(tiny_model()), str(trained / "model"))
    assert found["html"] == str(trained / "probe.html")
    for side in ("base", "trained"):
        call(found[side], "--recipe", trained, "--samples", 8, "--out", "samples.jsonl", command="eval")
        samples = read_lines(trained.cwd() / "samples.jsonl")
        for problem in found["pass_at_k"]["problems"]:
            assert problem[side] == [sum(each["score"] for each in samples if each["id"] == problem["id"]), 8]
    greedy = [each["completion"] for each in read_lines(trained / "evals/before/heldout.jsonl")]
    marked = ["".join(token["text"] for token in each["tokens"]) for each in found["forks"]["examples"]]
    assert all(text.startswith(reply) for text, reply in zip(marked, greedy, strict=True))
    assert 0 < found["drift"]["kl"]["low"] < found["drift"]["kl"]["mean"] < found["drift"]["kl"]["high"]
    assert probed(tiny_model(), trained, "--samples", 8) == found | {"html": "probe.html"}


def test_the_change_of_a_token_is_that_of_its_log_prob(trained, tiny_model):
    example = probed(trained, "--parts", "forks")["forks"]["examples"][0]
    prompt = tiny.tokenizer().encode(f"s:add<end>u:{example['prompt']}<end>a:")
    reply = tiny.tokenizer().convert_tokens_to_ids([token["text"] for token in example["tokens"]])
    models = (tiny.AutoModelForCausalLM.from_pretrained(each) for each in (tiny_model(), trained / "model"))
    (before, entropy), (after, _) = (tiny.plain_logprobs(m, tiny.episode(prompt, reply).segments[0]) for m in models)
    assert [token["change"] for token in example["tokens"]] == pytest.approx((after - before).tolist(), abs=1e-4)
    assert [token["entropy"] for token in example["tokens"]] == pytest.approx(entropy.tolist(), abs=1e-4)


def test_one_model_is_gone_before_the_other_loads(trained, monkeypatch):
    alive, load = [], probe.load_policy

    def watched(*arguments):
        assert not any(each() for each in alive)
        policy = load(*arguments)
        alive.extend(map(weakref.ref, policy.model.parameters()))
        return policy

    monkeypatch.setattr(probe, "load_policy", watched)
    assert "pass@k: " in call(trained, "--samples", 2).stdout


def test_a_lora_agent_run_is_probed_from_the_end_of_its_warm_start(tiny_model, tmp_path):
    (tmp_path / "env.py").write_text(ENVIRONMENT)
    warm = {"warm_start__data": "train.jsonl", "warm_start__steps": 2, "warm_start__lr": 0.01, "model__lora_rank": 2}
    agent = {"task__env": "env.py:Again", "reward__correctness": "env", "rollout__max_turns": 2}
    out = tmp_path / "run"
    run(tiny.write_recipe(tmp_path, tiny_model(), rollout__max_tokens=24, **warm, **agent), out)
    found = probed(out, "--samples", 4)
    assert found["base"] == str(out / "checkpoints/step-000000")
    assert [name for name, group in found["weights"]["groups"].items() if group["changed"]] == ["attention", "mlp"]
    assert found["pass_at_k"]["curve"][-1]["trained"]["mean"] > 0

    shutil.rmtree(out / "model")  # as an unfinished run is
    unfinished = probed(out, "--parts", "weights")
    assert unfinished["trained"] == str(out / "checkpoints/step-000003")
    assert unfinished["weights"]["total"] == pytest.approx(found["weights"]["total"])
    shutil.rmtree(out / "checkpoints/step-000000")
    with pytest.raises(InputError, match="warm start and RL together"):
        call(out)


def test_without_data_it_does_the_parts_that_need_none(tiny_model):
    result = call(tiny_model(), tiny_model())
    assert "the same weights" in result.stdout
    assert "KL from the base is 0 (0 to 0)" in result.stdout
    assert "Give --data" in result.stdout


def test_a_model_that_has_become_nan_can_be_probed(trained, tiny_model, tmp_path):
    broken = changed(tiny_model(), tmp_path / "broken", lambda weight: weight * torch.nan)
    assert call(tiny_model(), broken, "--recipe", trained, "--samples", 2).stdout.count("not finite") == 3
    assert probed(tiny_model(), broken)["weights"]["total"]["moved"] == 1


def test_mismatched_models_are_refused_except_for_the_parts_that_can_run(trained, tiny_model, byte_model, tmp_path):
    with pytest.raises(InputError, match=r"different vocabularies.*--parts pass-at-k$"):
        call(byte_model, trained)
    assert probed(byte_model, trained, "--parts", "pass-at-k", "--samples", 2)["pass_at_k"]["curve"]

    wider = tiny.save_model(tmp_path / "wider", hidden_size=64)
    with pytest.raises(InputError, match=r"different shapes.*embed_tokens.*--parts drift$"):
        call(tiny_model(), wider)
    drift = probed(tiny_model(), wider, "--parts", "drift")["drift"]
    assert (drift["kl"]["mean"] > 0, drift["residual"]) == (True, None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--parts", "wieghts"], "Did you mean `weights`"),
        (["--parts", "forks"], "needs problems"),
        (["--samples", "4"], "no effect"),
        (["--text", "absent.txt"], "absent.txt"),
        (["--html", "notes.txt"], "End its name with .html"),
        (["--set", "train.lr=1"], "no effect"),
    ],
)
def test_bad_flags_are_refused_before_a_model_is_opened(flags, message):
    with pytest.raises(InputError, match=message):
        call("./absent", "./gone", *flags)


def test_it_replaces_its_own_page_and_nobody_elses(tiny_model, tmp_path):
    for _ in range(2):
        call(tiny_model(), tiny_model(), "--parts", "weights")
    (tmp_path / "probe.html").write_text("mine")
    with pytest.raises(InputError, match="not a page of `whyrl probe`"):
        call(tiny_model(), tiny_model())
    with pytest.raises(InputError, match="BASE TRAINED"):
        call(tiny_model())
    assert (tmp_path / "probe.html").read_text() == "mine"


@pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")
def test_the_page_draws_offline_and_keeps_markup_as_text(byte_model, tmp_path, monkeypatch):
    playwright = pytest.importorskip("playwright.sync_api")
    tuned = changed(byte_model, tmp_path / "<img src=x>", lambda weight: weight + 0.02 * torch.randn_like(weight))
    rows = [{"id": f"{MARKUP}{n}", "prompt": f"{n} {MARKUP}", "answer": "1"} for n in range(6)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    said = iter([MARKUP, MARKUP, "1"])  # the base's samples, its greedy replies, and the trained model's samples

    def sample(sampler, requests, *settings):
        chat = probe.build_setup(tiny.build_recipe(tiny.tables(byte_model), "test"), training=False).chat
        return scripted.ScriptedSampler(chat, [next(said)]).sample(requests, *settings)

    monkeypatch.setattr(LocalSampler, "sample", sample)
    assert "\x1b" not in call(byte_model, tuned, "--data", "data.jsonl", "--samples", 4).output

    file, errors = (tmp_path / "probe.html").as_uri(), []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_context(offline=True).new_page()
        page.set_default_timeout(120_000)
        page.set_viewport_size({"width": 390, "height": 800})
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: request.url != file and errors.append(request.url))
        page.goto(file)
        assert page.locator(".plot").count() == page.locator(".js-plotly-plot").count() == 8
        assert page.locator("[data-chart=difference]").evaluate("plot => plot.data.at(-1).y") == [1, 1, 1]
        assert page.locator("img").count() == 0
        assert page.locator(".reply").first.inner_text() == MARKUP.replace("\x1b", "\\x1b") + "<|im_end|>"
        assert page.locator(".reply mark").count() > 0
        assert "<img src=x onerror" in page.locator("details").first.text_content()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert errors == []
