from pathlib import Path

import pytest

from whyrl.errors import InputError
from whyrl.recipe.load import builtin_recipes, dump_recipe, load_recipe
from whyrl.recipe.presets import PRESETS

MINIMAL = '[model]\nname = "owner/model"\n[task]\ntrain = "data/train.jsonl"\n'


@pytest.fixture
def file(tmp_path):
    (tmp_path / "my.toml").write_text(MINIMAL)
    return tmp_path / "my.toml"


@pytest.mark.parametrize("name", builtin_recipes())
def test_built_in_recipes_are_valid(name):
    assert load_recipe(name).target_set in load_recipe(name).eval_sets


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("prompts", [1, 3, 8])
def test_a_resolved_recipe_loads_as_itself(file, tmp_path, name, prompts):
    teacher = ["teacher.name=big/model"] * (name == "distill")
    recipe = load_recipe(file, [f"algorithm.name={name}", f"rollout.prompts={prompts}", *teacher])
    (tmp_path / "resolved.toml").write_text(dump_recipe(recipe))
    assert load_recipe(tmp_path / "resolved.toml").flat() == recipe.flat()


def test_a_preset_applies_and_explicit_keys_override_it(file):
    grpo = load_recipe(file).algorithm
    assert (grpo.kl_coef, grpo.updates, grpo.epochs) == (0, 1, 1)
    dapo = load_recipe(file, ["algorithm.name=dapo", "rollout.max_tokens=100", "algorithm.clip_low=0.1"]).algorithm
    assert (dapo.clip_low, dapo.clip_high, dapo.overlong_buffer, dapo.sampling) == (0.1, 0.28, 20, "dynamic")


def test_a_new_name_takes_effect_on_a_resolved_recipe(file):
    expected = load_recipe(file, ["algorithm.name=gspo", "algorithm.kl_coef=0.1"])
    file.write_text(dump_recipe(load_recipe(file, ["algorithm.name=dapo", "algorithm.kl_coef=0.1"])))
    assert load_recipe(file, ["algorithm.name=gspo"]).flat() == expected.flat()


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("quickstart", "task.env=env.py:Mine"),
        ("quickstart", "sampler.max_staleness=1"),
        ("search", "task.env=math"),
        ("moe", "rollout.prompts=2 algorithm.kl_coef=0.1 algorithm.kl_in=reward"),
    ],
)
def test_a_runs_recipe_takes_overrides_as_its_source_did(file, name, overrides):
    file.write_text(dump_recipe(load_recipe(name)))
    assert load_recipe(file, overrides.split()) == load_recipe(name, overrides.split())


def test_keys_that_an_override_leaves_unused_are_dropped_with_a_warning(file, caplog):
    local = load_recipe("math-1gpu", ["sampler.engine=local"])
    assert not local.vllm.colocate and "`vllm.colocate`: `sampler.engine` is not vllm" in caplog.text
    assert load_recipe("search", ["algorithm.name=sft"]).warm_start == load_recipe(file).warm_start
    with pytest.raises(InputError, match="no effect"):
        load_recipe("math-1gpu", ["sampler.engine=local", "vllm.colocate=true"])
    file.write_text(MINIMAL + "[vllm]\ncolocate = true\n")
    with pytest.raises(InputError, match="no effect"):
        load_recipe(file, ["train.steps=3"])


def test_loose_spellings_are_normalised(file, tmp_path):
    clean = "algorithm.name=dr-grpo train.lr=1e-5 rollout.group_size=4 train.log_to=['wandb'] learner.fp8=true"
    expected = load_recipe(file, [*clean.split(), "task.eval.Hard=sets/h.csv"])
    file.write_text(
        rf"""
        [Model]
        Name = "owner/model"
        [TASK]
        env = "Math"
        train = 'data\train.jsonl'
        eval.Hard = '{Path.cwd()}\sets\h.csv'
        [algorithm]
        name = "Dr. GRPO"
        [rollout]
        group-size = "4"
        [train]
        LR = "1e-5"
        log_to = "WandB"
        [learner]
        fp8 = "True"
        """
    )
    assert load_recipe(file) == expected == load_recipe(file, ["Algorithm.Name=DR_GRPO", "train.lr='1e-5'"])


def test_text_becomes_a_list_as_its_key_needs(file):
    given = ["verifier.name=j", "verifier.criteria=Right, and short.", "sampler.engine=vllm", "vllm.args=-a 1,2"]
    recipe = load_recipe(file, given)
    assert (recipe.verifier.criteria, recipe.vllm.args) == (["Right, and short."], ["-a", "1,2"])


def test_paths_are_relative_to_the_file_and_overrides_to_the_shell(file, tmp_path, monkeypatch):
    (tmp_path / "shell").mkdir()
    monkeypatch.chdir(tmp_path / "shell")
    recipe = load_recipe("../my.toml", ["task.eval=test.csv", "reward.auxiliary=r.py:a,r.py:b"])
    assert recipe.model.name == "owner/model"
    assert recipe.task.train == str(tmp_path / "data/train.jsonl")
    assert recipe.eval_sets == {"heldout": str(tmp_path / "shell/test.csv")}
    assert recipe.reward.auxiliary == [f"{tmp_path}/shell/r.py:{name}" for name in "ab"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(file, encoding):
    expected = load_recipe(file)
    file.write_bytes(MINIMAL.replace("\n", "\r\n").encode(encoding))
    assert load_recipe(file) == expected


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        ("rollout.group_sise=4", "unknown key `rollout.group_sise`. Did you mean `group_size`"),
        ("trian.lr=1", "Did you mean `train`"),
        ("train.learning_rate=1", "Did you mean `train.lr`"),
        ("train.max_tokens=1", "Did you mean `rollout.max_tokens`"),
        ("warm_start.epochs=3", "unknown key `warm_start.epochs`. Length is set in steps.*`warm_start.steps`"),
        ("train.num_train_epochs=3", "Did you mean `train.epochs`"),
        ("warm_start.learning_rate=1", "Did you mean `warm_start.lr`"),
        ("teacher.dtype=bf16", "Did you mean `teacher.precision`"),
        ("task.data=a.csv", "Did you mean `task.train`"),
        ("train.limit=1", "Known here"),
        ("eval.batch_size=1", "Known here"),
        *((f"algorithm.name={name}", "should be [^?]*$") for name in ("dpo", "ppo", "orpo", "simpo", "gdpo")),
        ("algorithm.name=gpro", "Did you mean `grpo`"),
        ("algorithm.name=dr-gpro", "Did you mean `dr-grpo`"),
        ("rollout.min_p=0.1", "would bias every importance ratio"),
        ("train.lr=fast", "`train.lr` is 'fast', but should be a valid number"),
        ("train.lr=nan", "finite"),
        ("train.steps=true", "valid integer"),
        ("train=3", "must be a table"),
        ("train.lr", "KEY=VALUE"),
        ("rollout.temperature=0", "greater than 0"),
        ("rollout.group_size=1", "2 or more"),
        ("algorithm.updates=9", "at most `rollout.prompts`"),
        ("algorithm.overlong_buffer=600", "at most `rollout.max_tokens`"),
        ("task.eval.../up=x.csv", "will name a file"),
        ("algorithm.clip_high=0.28", "no effect: with one update"),
        ("algorithm.name=kl-cov algorithm.updates=1", "no effect: with one update"),
        ("algorithm.name=kl-cov algorithm.clip_high=0.3", "no effect: `algorithm.clip` is kl-cov"),
        ("algorithm.overlong_penalty=2", "no effect: `algorithm.overlong_buffer` is 0"),
        ("algorithm.kl_estimator=k2", "no effect: `algorithm.kl_coef` is 0"),
        ("algorithm.kl_coef=0.1 algorithm.kl_estimator=k1", "expected gradient is 0"),
        ("algorithm.name=sft algorithm.entropy_coef=0.1", "no effect: SFT"),
        ("algorithm.name=sft rollout.group_size=4", "no effect: SFT"),
        ("algorithm.name=sft rollout.temperature=0.7", "no effect: SFT"),
        ("algorithm.name=sft task.env=e.py:E reward.weights.calls=-1", "no effect: SFT"),
        ("model.lora_alpha=8", "no effect: `model.lora_rank` is 0"),
        ("eval.samples=4", "greedy samples are all alike"),
        ("reward.correctness=text task.extract=boxed", "no effect: it is the math grader's"),
        ("algorithm.name=distill teacher.name=t algorithm.correction=token-mask", "no effect: under `distill`"),
    ],
)
def test_a_bad_override_gets_a_specific_error(file, overrides, error):
    with pytest.raises(InputError, match=error):
        load_recipe(file, overrides.split())


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", "`model.name` is missing"),
        ("[model\n", "line 1"),
        ("a = " + "[" * 9000, "nested"),
        (" " * 200_000, "at most"),
        ("[model]\nname = “owner/model”", "name = “owner.*curly"),
        ("seed =\xa00", "no-break"),
        (r'train = "C:\Users\me\train.csv"', "backslash"),
        (MINIMAL.replace("/train", r"\train"), r"`task.train` has `\\t`"),
        (MINIMAL + r'system_prompt = "Answer in \boxed{}."', r"`task.system_prompt` has `\\b`"),
        ("seed = " + "9" * 5000, "not valid TOML"),
        ("```toml\nseed = 0", "fence"),
        ("model:\n  name: m", "YAML"),
        ("fp8 = True", "small letters"),
        ("lr = 0,001", "number"),
        ("name = grpo", "in quotes"),
        (MINIMAL + "[task]", "twice"),
        (MINIMAL + "[train]\nlr = 0.1\nLR = 0.2", "unknown key `train.LR`"),
    ],
    ids=lambda text: ascii(text[-20:]),
)
def test_a_bad_file_gets_a_specific_error(file, text, error):
    file.write_text(text)
    with pytest.raises(InputError, match=f"(?s)my.toml.*{error}"):
        load_recipe(file)


def test_a_prompt_template_may_have_line_breaks():
    recipe = load_recipe("quickstart", [r'task.prompt_template="{context}\n\n{question}"'])
    assert recipe.task.prompt_template == "{context}\n\n{question}"
