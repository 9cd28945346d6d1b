"""Several sources, epochs, the limit on prompts and the curriculum, and that a run stays exact through them."""

import json
import os
import shutil
import signal
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import tiny
import tomli_w
from runs_on_disk import assert_same_run, forked_rank, lines, log, run, scripted_doctor
from typer.testing import CliRunner

import whyrl
from whyrl.ablation.recipes import parse_tries
from whyrl.cli import app
from whyrl.doctor.audit.confirmation import Rescorer
from whyrl.doctor.logs import read
from whyrl.envs import Problem
from whyrl.envs.reasoning_gym.tasks import TASK
from whyrl.errors import InputError
from whyrl.recipe.evaluation import eval_recipe
from whyrl.recipe.load import load_recipe
from whyrl.recipe.schema import Recipe
from whyrl.runs.stored_recipe import open_recipe
from whyrl.trainer.datasets import Datasets, gym_notices, require_gym_graders
from whyrl.trainer.eval_items import trained_on
from whyrl.trainer.generate import compute_rewards
from whyrl.trainer.guard.guard import Guard
from whyrl.trainer.launch import train
from whyrl.trainer.manifest import describe_sources
from whyrl.trainer.metrics import rollout_metrics
from whyrl.trainer.parent import Parent
from whyrl.trainer.preflight.full_check import check, write_teachable
from whyrl.trainer.preflight.inputs import check_overlap
from whyrl.trainer.preflight.synthetic_answers import synthetic_episode
from whyrl.trainer.prompt_stream import PromptStream, item_at, source_turns
from whyrl.trainer.setup import build_setup

EXAMPLES = Path(__file__).parents[2] / "examples"
OWN = """
from whyrl.envs import Environment

def letters(completions, word, **kwargs):
    return [{"score": float(w < "c" or len(c) % 2), "acc": 0.25} for c, w in zip(completions, word)]

class Twice(Environment):
    def respond(self, messages):
        return "again" if len(messages) < 3 else None

    def reward(self, messages):
        return len(messages[-1]["content"]) % 2
"""
SOURCES = [
    {"data": "train.jsonl", "weight": 2},
    {"data": "words.jsonl", "reward": "own.py:letters", "prompt_template": "say {word}"},
    {"data": "train.jsonl", "name": "agent", "env": "own.py:Twice"},
]
SETS = {"heldout": "heldout.jsonl", "words": "other_words.jsonl", "agent": "heldout.jsonl"}


def write_mixture(folder, model, **changes):
    path = tiny.write_recipe(folder, model, **{"task__train": SOURCES, "task__eval": SETS} | changes)
    (folder / "own.py").write_text(OWN)
    for name, words in (("words", "abc"), ("other_words", "wxyz")):
        rows = [{"word": word, "data_source": f"lab/{'early' if word in 'aw' else 'late'}"} for word in words]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rollouts(folder):
    return [row for file in sorted((folder / "rollouts").iterdir()) for row in lines(file)]


def interrupt_after(step):
    def fault(trainer):
        report = trainer.logger.report
        trainer.logger.report = lambda at, *rest: (
            report(at, *rest),
            at == step and os.kill(os.getpid(), signal.SIGINT),
        )

    return fault


CURRICULUM = {"task__curriculum": "pass-rate", "train__steps": 6, "train__checkpoint_every": 3}


@pytest.fixture(scope="module")
def whole(tiny_model, tmp_path_factory):
    """Return the recipe and the folder of a run with three sources and a curriculum."""
    folder = tmp_path_factory.mktemp("mixture")
    recipe = write_mixture(folder, tiny_model(), **CURRICULUM)
    run(recipe, folder / "run")
    return recipe, folder / "run"


def test_every_stretch_of_the_stream_keeps_to_the_weights_wherever_it_starts():
    weights = {"a": 3, "b": 1, "c": 0.1, "d": 2.5}
    turns = source_turns(weights, 0, 660)
    assert Counter(name for name, _ in turns.values()) == {"a": 300, "b": 100, "c": 10, "d": 250}
    assert [index for name, index in turns.values() if name == "b"] == list(range(100))
    for start in range(0, 600, 7):
        assert source_turns(weights, start, 9) == {position: turns[position] for position in range(start, start + 9)}


def test_each_source_has_its_own_reward_environment_template_and_metrics(whole):
    _, folder = whole
    rows, first = rollouts(folder), log(folder)[1]
    assert Counter(row["source"] for row in rows) == {"train": 48, "words": 24, "agent": 24}
    for row in rows:
        assert ("messages" in row, row["prompt"].startswith("say")) == (row["source"] == "agent", "acc" in row["extra"])
        if row["source"] == "train":
            assert row["reward"] == sum(map(str.isdigit, row["completion"])) / 8
    for name in ("train", "words", "agent"):
        own = [row["reward"] for row in rows if (row["step"], row["source"]) == (1, name)]
        assert first[f"source/{name}/reward"] == pytest.approx(fmean(own))
    assert (first["custom/acc"], first["source/train/share"]) == (0.25, 0.5)
    assert {"source/lab/early/reward", "source/lab/late/reward", "source/words/reward"} <= read(folder)[
        0
    ].signals.keys()

    scores = {name: lines(folder / f"evals/after/{name}.jsonl") for name in SETS}
    assert ("messages" in scores["agent"][0], "messages" in scores["heldout"][0]) == (True, False)
    assert log(folder)[-1]["source/lab/early/eval/words"] == scores["words"][0]["score"]


def test_a_resume_and_a_fork_are_exact(whole, tmp_path):
    recipe, folder = whole
    assert log(folder)[-1]["curriculum/skipped"] > 0
    assert run(recipe, tmp_path / "run", fault=interrupt_after(4)).step == 4
    run(recipe, tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", folder)
    train(load_recipe(recipe), tmp_path / "fork", parent=Parent.parse(f"{folder}@3"), quiet=True)
    assert (log(tmp_path / "fork"), rollouts(tmp_path / "fork")) == (log(folder), rollouts(folder)[48:])


@pytest.mark.parametrize(
    "changes",
    [
        {"sampler__max_staleness": 3, "algorithm__name": "dapo"},
        pytest.param({"algorithm__name": "dapo"}, marks=pytest.mark.thorough),
        pytest.param({"sampler__max_staleness": 1}, marks=pytest.mark.thorough),
    ],
)
def test_a_resume_is_exact_with_stale_rollouts_and_dynamic_sampling(tiny_model, tmp_path, changes):
    recipe = write_mixture(tmp_path, tiny_model(), **CURRICULUM | changes, task__eval={})
    run(recipe, tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "run")
    for lost in ("checkpoints/step-000006", "model"):
        shutil.rmtree(tmp_path / "run" / lost)
    run(recipe, tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_rollback_rewinds_the_curriculum(tiny_model, tmp_path, monkeypatch):
    settings = CURRICULUM | {"train__steps": 4, "train__checkpoint_every": 1, "guard__mode": "recover"}
    recipe, streams = write_mixture(tmp_path, tiny_model(), **settings, task__eval={}), {}
    monkeypatch.setattr(Guard, "diagnose", Guard.diagnose)

    def watch(trainer):
        scripted_doctor(trainer)
        next_batch = trainer.rollouts.next_batch
        trainer.rollouts.next_batch = lambda generate, setup, step, stream: (
            streams.setdefault(step, []).append(replace(stream, chances={}))
            or next_batch(generate, setup, step, stream)
        )

    run(recipe, tmp_path / "run", fault=watch)
    assert len(streams[3]) == 3
    assert streams[3][0].pass_rates
    assert streams[3][0] == streams[3][1] == streams[3][2]


def test_the_curriculum_prefers_problems_that_are_sometimes_solved_and_leaves_reward_unbiased(tiny_model, tmp_path):
    setup = build_setup(load_recipe(tiny.write_recipe(tmp_path, tiny_model(), task__curriculum="pass-rate")))
    stream, taken = PromptStream(), []
    rates = {problem.id: 0.5 if number < 2 else 1.0 for number, problem in enumerate(setup.problems)}
    for _ in range(300):
        episodes = [
            replace(tiny.episode([1], [2], group, reward), problem=problem, rewards={"correct": reward})
            for group, problem in stream.take(setup, 2).items()
            for reward in (1.0, 2 * rates[problem.id] - 1)
        ]
        stream.record(episodes)
        taken += episodes
    assert len({each.problem.id for each in taken[:20]}) == 10
    assert fmean(rates[each.problem.id] == 0.5 for each in taken) == pytest.approx(2 / 2.8, abs=0.05)
    assert rollout_metrics(taken, chances=stream.chances)["reward"] == pytest.approx(0.9, abs=0.02)


def test_epochs_become_steps_over_the_rows_that_are_short_enough(tiny_model, tmp_path):
    recipe = tiny.write_recipe(tmp_path, tiny_model(), task__max_prompt_tokens=12, task__eval={})
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write(json.dumps({"prompt": "1+" * 300, "answer": "0"}) + "\n")
    assert run(recipe, tmp_path / "run", "train.epochs=1").step == 3
    assert run(tmp_path / "run", tmp_path / "run", "train.epochs=2", resume=True).step == 5
    assert set(Counter(row["id"] for row in rollouts(tmp_path / "run")).values()) == {2 * 4}
    with pytest.raises(InputError, match="has reached step 5"):
        run(recipe, tmp_path / "run", "train.epochs=1", resume=True)
    with pytest.raises(InputError, match=r"no prompt is within .* The shortest has 11"):
        build_setup(load_recipe(recipe, ["task.max_prompt_tokens=5"]))


def test_sft_mixes_sources_by_size_if_they_have_no_weights(tiny_model, tmp_path):
    changes = {"algorithm__name": "sft", "task__train": ["train.jsonl", "heldout.jsonl"], "task__eval": {}}
    setup = build_setup(load_recipe(tiny.write_recipe(tmp_path, tiny_model(), **changes), ["train.epochs=2"]))
    drawn = PromptStream().take_examples(setup, 16).values()
    assert (len({(each.problem.source, each.problem.id) for each in drawn}), setup.recipe.train.steps) == (16, 8)


def test_hashes_trust_overlap_and_moves_cover_every_source(whole, tmp_path, monkeypatch):
    moved = shutil.copytree(whole[0].parent, tmp_path / "moved")
    os.rename(whole[0].parent, hidden := tmp_path / "hidden")  # noqa: PTH104
    try:
        recipe = open_recipe(moved / "run", trust_code=True)
    finally:
        hidden.rename(whole[0].parent)
    assert (recipe.sources["words"].reward, recipe.sources["agent"].data) == (
        f"{moved}/own.py:letters",
        f"{moved}/train.jsonl",
    )
    with (moved / "words.jsonl").open("a") as file:
        file.write('{"word": "w"}\n')
    with pytest.raises(InputError, match="the content of train has changed"):
        train(recipe, moved / "run", resume=True, quiet=True)
    assert [each.evidence for each in check_overlap(build_setup(recipe))] == [
        "1 of the 4 items of `words` are also trained on."
    ]
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "somebody-else"))
    with pytest.raises(InputError, match=r"(?s)task.train = \S+own.py:letters.*task.train = \S+own.py:Twice"):
        open_recipe(moved / "run")


def test_an_evaluation_takes_the_settings_of_the_source_that_its_set_is_named_after(whole):
    source = load_recipe(whole[0], ["rollout.max_turns=3"])
    words, agent, plain, gym = (
        eval_recipe("m", data, source, {}) for data in ("words", "agent", None, "reasoning-gym:gcd")
    )
    assert (words.task.prompt_template, Path(words.grader_of("heldout")).name) == ("say {word}", "own.py:letters")
    assert (Path(agent.task.env).name, agent.grader_of("heldout"), agent.rollout.max_turns) == (
        "own.py:Twice",
        "env",
        3,
    )
    assert (plain.task.env, Path(plain.grader_of("heldout")).name) == ("math", "reward.py:digits")
    assert gym.grader_of("heldout") == "reasoning-gym"


def test_check_probes_each_sources_reward_and_names_one_that_teaches_nothing(tiny_model, tmp_path):
    recipe = write_mixture(tmp_path, tiny_model())
    (tmp_path / "own.py").write_text(OWN.replace('w < "c"', "True").replace('len(messages[-1]["content"]) % 2', "1"))
    evidence = [each.evidence for each in check(load_recipe(recipe)).findings]
    assert "None of the 8 groups of the source `words` has reward variance. Its mean score is 1." in evidence
    assert any(each.startswith("In the source `agent`: The environment gives 1") for each in evidence)


@pytest.mark.parametrize(
    "command",
    [
        "audit {run} --confirm",
        "eval {run} --data words --out {out}.jsonl",
        "ablate {run} --out {out} --workers 1 --seeds 1 --budget 6 --try train.lr=1e-4",
        pytest.param("probe {run} --limit 2 --samples 2", marks=pytest.mark.thorough),
    ],
)
def test_other_commands_work_on_a_mixture(whole, tmp_path, command):
    line = command.format(run=whole[1], out=tmp_path / "out")
    result = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False)
    assert result.exit_code in (0, 1), result.output
    assert json.loads(result.stdout)


def test_the_audit_scores_again_with_each_sources_own_reward_and_columns(whole):
    rescorer = Rescorer.of_run(whole[1], trust_code=False)
    rewards = {name: [each.name for each in own.values()] for name, own in rescorer.functions.items()}
    assert rewards == {"train": ["digits"], "words": ["letters"], "agent": []}
    assert [row["word"] for row in rescorer.columns["words"]().values()] == ["a", "b", "c"]


@pytest.mark.thorough
def test_two_ranks_train_a_mixture_with_normalised_components_as_one_does(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("whyrl.trainer.fsdp.world.child", forked_rank)
    reward = {"reward__auxiliary": ["reward.py:digits"], "reward__normalize": True, "reward__combine": "sum"}
    recipe = write_mixture(tmp_path, tiny_model(), **reward, task__eval={}, train__steps=1)
    for devices in (1, 2):
        run(recipe, tmp_path / str(devices), f"parallel.devices={devices}")
    assert log(tmp_path / "2")[1]["grad_norm"] == pytest.approx(log(tmp_path / "1")[1]["grad_norm"], rel=1e-4)


def test_the_teachable_prompts_of_a_reasoning_gym_task_keep_their_scorer(byte_model, tmp_path):
    recipe = tiny.write_recipe(tmp_path, byte_model, task__eval={}, reward__correctness="reasoning-gym")
    setup = build_setup(load_recipe(recipe, ["task.train=reasoning-gym:gcd:size=2"]))
    write_teachable(tmp_path / "train.jsonl", setup.recipe, setup.problems)
    setup = build_setup(load_recipe(recipe))
    episodes = [synthetic_episode(setup, problem, problem.answer) for problem in setup.problems]
    compute_rewards(setup, episodes, auxiliary=True)
    assert [episode.reward for episode in episodes] == [1, 1]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([{"data": "a.jsonl", "wieght": 2}], "source 1 of `task.train` has the unknown key `wieght`. Did you mean"),
        (["a.jsonl", {"weight": 2}], "source 2 of `task.train` has no `data`"),
        ([{"data": "a.jsonl", "weight": 0}], "`weight` of source 1 of `task.train` is 0"),
        (["a/train.jsonl", "a/train.csv"], "two sources named `train`"),
        (["a.jsonl", {"data": "b.jsonl", "env": "serch"}], "In the source `b`, `task.env` is 'serch'"),
        ([{"data": "a.jsonl", "reward": "text"}], "`reward.correctness` would have no effect"),
        ([], "`task.train` is"),
    ],
)
def test_bad_sources_are_refused(tmp_path, sources, message):
    with pytest.raises(InputError, match=message):
        load_recipe(tiny.write_recipe(tmp_path, "model", task__train=sources, task__eval={}))


@pytest.mark.parametrize(("example", "source"), [("mixture", "products"), ("reasoning-gym", None)])
def test_the_examples_run(byte_model, tmp_path, example, source):
    small = ["train.steps=1", "rollout.max_tokens=4", "rollout.group_size=2", "eval.limit=2"]
    run(EXAMPLES / example / "recipe.toml", tmp_path / "run", f"model.name={byte_model}", *small)
    rows = rollouts(tmp_path / "run")
    assert source in {row.get("source") for row in rows if "acc" in row["extra"]}
    assert None not in {row["reward"] for row in rows}


def test_a_template_for_other_data_leaves_reasoning_gym_alone(byte_model, tmp_path):
    (tmp_path / "maths.jsonl").write_text('{"context": "Ann has 2.", "question": "How many?", "answer": 2}')
    sources = [{"data": "maths.jsonl", "weight": 3}, {"data": "reasoning-gym:gcd:size=2", "weight": 1}]
    changes = {"task__prompt_template": "{context}\n\n{question}", "task__eval": "reasoning-gym:gcd:size=2"}
    setup = build_setup(load_recipe(tiny.write_recipe(tmp_path, byte_model, task__train=sources, **changes)))
    prompts = [each.prompt[:12] for each in (*setup.problems, *setup.eval_sets["heldout"])]
    assert prompts == ["Ann has 2.\n\n", *["Find the Gre"] * 4]


@pytest.mark.thorough
def test_the_doctor_finds_the_source_that_loses_when_two_rewards_conflict(tiny_model, tmp_path):
    sources = [
        {"data": "train.jsonl", "weight": 3},
        {"data": "train.jsonl", "name": "words", "reward": "own.py:no_digits"},
    ]
    recipe = write_mixture(tmp_path, tiny_model(), task__train=sources, task__eval={}, train__steps=50, train__lr=5e-3)
    (tmp_path / "own.py").write_text(
        "def no_digits(completions):\n    return [1 - sum(map(str.isdigit, text)) / 8 for text in completions]"
    )
    run(recipe, tmp_path / "run")
    (finding,) = [each for each in whyrl.diagnose(tmp_path / "run").findings if each.id == "source-regression"]
    assert finding.signals == ["source/words/reward", "source/train/reward"]


@pytest.mark.thorough
def test_other_libraries_environments_mix_in_one_run(byte_model, tmp_path):
    sources = [
        {"name": "trl", "data": "resets:4", "env": f"{EXAMPLES}/trl-environment/env.py:Thermostat"},
        {"env": f"verifiers:{EXAMPLES}/verifiers/small_sums.py"},
        {
            "name": "agent",
            "data": f"{EXAMPLES}/openai-agent/train.jsonl",
            "env": f"{EXAMPLES}/openai-agent/agent.py:solve",
        },
        {"data": "reasoning-gym:gcd:size=4"},
    ]
    task = {"train": [each | {"weight": 1} for each in sources], "eval": {"small_sums": "verifiers:small_sums"}}
    task["env_config"] = {"agent": {"harness": {"id": "null"}}}
    settings = tiny.tables(byte_model, train__steps=1, rollout__group_size=2, eval__limit=1) | {"task": task}
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(settings))
    run(tmp_path / "recipe.toml", tmp_path / "run")
    scored = Counter(row["source"] for row in rollouts(tmp_path / "run") if row["reward"] is not None)
    assert scored == dict.fromkeys(["trl", "small_sums", "agent", "gcd"], 2)
    assert eval_recipe("m", None, load_recipe(tmp_path / "run"), {}).task.env_config == task["env_config"]


@pytest.mark.parametrize(
    ("trained", "held_out", "shared"),
    [
        ("solve: {prompt}", "", 3),
        ("", "{{x}} {prompt}!", 3),
        ("{context}\n\n{prompt}", "", 2),
        ("{context}\n\n{prompt}", "Q: {prompt} Given: {context}", 2),
    ],
)
def test_no_template_hides_a_row_that_is_trained_on(byte_model, tmp_path, trained, held_out, shared):
    sources = [{"data": "train.jsonl", "prompt_template": trained}, "other.jsonl"]  # One alone would lend its template.
    recipe = tiny.write_recipe(tmp_path, byte_model, task__train=sources, task__prompt_template=held_out)
    rows = [{"context": "a\n\nb", "prompt": f"{n}+1", "answer": n + 1} for n in range(4)]
    others = [*rows[:2], rows[2] | {"context": "c"}, rows[3] | {"answer": 0}, rows[0] | {"prompt": "0+0+1"}]
    for name, items in (("train", rows), ("heldout", others), ("other", [rows[0] | {"prompt": "9+9"}])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, items)))
    setup = build_setup(load_recipe(recipe))
    assert trained_on(setup, setup.eval_sets["heldout"]) == setup.eval_sets["heldout"][:shared]


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (7, 2), (6, -7), (0.01, 0.5)])
def test_pass_rates_do_not_depend_on_the_scale_of_the_reward(scale, shift):
    def rates(*groups):
        stream = PromptStream()
        for rewards in groups:
            stream = replace(stream.for_next_step(), chances={0: 1.0})
            stream.record(
                [replace(tiny.episode([1], [2], 0, 0.0), rewards={"correct": r * scale + shift}) for r in rewards]
            )
        return list(stream.pass_rates.values())

    assert rates([0, 0, 0, 1]) == [0.25]
    assert (rates([0, 1], [1, 1]), rates([0, 1], [0, 0])) == ([0.75], [0.25])
    assert rates([0.5] * 3, [0.5] * 3) in ([0], [1])


def test_a_fork_with_other_weights_goes_on_within_each_source(tiny_model, tmp_path):
    def recipe(weight, steps):
        sources = [{"data": "train.jsonl", "weight": weight}, {"data": "train.jsonl", "name": "other"}]
        return tiny.write_recipe(tmp_path, tiny_model(), task__train=sources, task__eval={}, train__steps=steps)

    run(recipe(9, 1), tmp_path / "run")
    train(load_recipe(recipe(1, 2)), tmp_path / "fork", parent=Parent.parse(f"{tmp_path / 'run'}@1"), quiet=True)
    drawn = [(row["source"], row["id"]) for row in (*rollouts(tmp_path / "run"), *rollouts(tmp_path / "fork"))][::4]
    problems = build_setup(load_recipe(recipe(1, 2))).problems_of("train")
    for name, count in (("train", 6), ("other", 2)):
        assert [id for source, id in drawn if source == name] == [
            item_at(problems, n, 0, name).id for n in range(count)
        ]


def test_the_manifest_looks_up_the_sources_once(whole, monkeypatch):
    setup, reads, sources = build_setup(load_recipe(whole[0])), [], Recipe.sources.fget
    monkeypatch.setattr(Recipe, "sources", property(lambda recipe: reads.append(1) or sources(recipe)))
    assert ([each["share"] for each in describe_sources(setup).values()], len(reads)) == ([0.5, 0.25, 0.25], 1)


def test_files_of_reasoning_gym_rows_keep_the_grader_that_was_asked_for(tmp_path):
    path = tiny.write_recipe(tmp_path, "model", reward__correctness="reasoning-gym")
    files, task = load_recipe(path), load_recipe(path, ["task.train=reasoning-gym:gcd"])
    others = [eval_recipe("m", data, files, {}) for data in (None, str(tmp_path / "train.jsonl"), "gsm8k")]
    assert [each.grader_of("heldout") for each in (files, *others, task)] == ["reasoning-gym"] * 3 + ["math"] * 2


def test_a_grader_of_reasoning_gym_rows_that_may_surprise_is_named(tmp_path):
    path = tiny.write_recipe(tmp_path, "model", task__env="e.py:E", reward__correctness="reasoning-gym")
    rows = [Problem("", "", None, {TASK: ""})]
    recipe, data = load_recipe(path, ["task.train=reasoning-gym:gcd"]), Datasets({"": rows}, {"heldout": rows}, {})
    (training,) = gym_notices(recipe)
    assert "not by the environment" in training
    with pytest.raises(InputError, match=r"`math` scores them\. Set `eval\.grader`"):
        require_gym_graders(recipe, data)
    require_gym_graders(load_recipe(path, ["task.train=reasoning-gym:gcd", "eval.grader=math"]), data)
    with pytest.raises(InputError, match=r"`math` scores them\. Set `reward\.correctness`"):
        require_gym_graders(load_recipe(path, ["reward.correctness=math"]), data)
    own = load_recipe(path, ["task.train=reasoning-gym:gcd", "reward.correctness=env"])
    assert (own.rewards, list(gym_notices(own))) == (["env"], [])


def test_an_arm_cannot_change_how_the_source_of_the_target_set_is_judged(whole):
    recipe = load_recipe(whole[0])
    recipe.task.eval = {"agent": recipe.eval_sets["agent"]}
    request = SimpleNamespace(tries=["it"], tried_settings=lambda: [["task.train=train.jsonl"]])
    with pytest.raises(InputError, match="the `env` of the source `agent` decides how arms are judged"):
        parse_tries(request, recipe, is_fork=False)
