"""`whyrl recipes --from`, on configs that are written here."""

import json
import tomllib
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.errors import InputError
from whyrl.recipe.importer import trl_settings, verl_settings
from whyrl.recipe.importer.convert import import_config
from whyrl.recipe.importer.render import render
from whyrl.recipe.importer.verl_command import parse_value
from whyrl.recipe.load import load_recipe

EXAMPLES = Path(__file__).parents[3] / "examples/configs"
TRL = {"model_name_or_path": "org/model", "dataset_name": "org/data", "reward_funcs": ["accuracy_reward"]}
VERL = "python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_files=/d model.path=a/b rollout.n=4"


class Result:
    def __init__(self, path, **options):
        self.imported = import_config(path, **options)
        self.text = render(self.imported)
        (path.parent / "recipe.toml").write_text(self.text, encoding="utf-8")
        self.values = load_recipe(path.parent / "recipe.toml").flat()
        self.unmatched = {each.setting.removeprefix("actor_rollout_ref."): each for each in self.imported.unmatched}
        self.notes = " ".join([*self.imported.to_do, *self.imported.assumptions, *self.imported.differences])

    def assert_has(self, expected):
        assert {key: self.values[key] for key in expected} == expected


def write(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def from_trl(folder, gpus=None, **settings):
    return Result(write(folder, "config.yaml", yaml.safe_dump(TRL | settings)), gpus=gpus)


def from_verl(folder, arguments="", before="", **options):
    command = f"{VERL} {arguments}"
    for name in ("model", "rollout", "actor"):
        command = command.replace(f" {name}.", f" actor_rollout_ref.{name}.")
    return Result(write(folder, "run.sh", f"{before}\n{command}\n"), **options)


def test_the_examples_give_these_recipes(tmp_path):
    trl = Result(write(tmp_path, "trl.yaml", (EXAMPLES / "trl.yaml").read_text()), gpus=1)
    trl.assert_has({"rollout.prompts": 4, "rollout.top_p": 0.95, "train.lr": 3e-6, "train.adam_beta2": 0.95})
    trl.assert_has({"train.schedule": "cosine", "train.min_lr_ratio": 0.1, "train.warmup_ratio": 0.1})
    assert list(trl.unmatched) == ["min_p", "output_dir"] and "min-p" in trl.notes
    verl = Result(write(tmp_path, "verl.sh", (EXAMPLES / "verl.sh").read_text()), variables={"DATA": "/data"})
    verl.assert_has({"rollout.prompts": 64, "algorithm.updates": 4, "rollout.max_tokens": 2048, "train.steps": 200})
    assert verl.values["task.train"] == [
        {"data": f"/data/{name}/train.parquet", "name": name} for name in ("gsm8k", "math")
    ]
    assert list(verl.unmatched) == ["rollout.gpu_memory_utilization"] and not verl.imported.to_do


def test_what_a_file_leaves_out_has_its_own_trainers_default(tmp_path):
    from_trl(tmp_path).assert_has(
        {
            "seed": 42,
            "train.schedule": "linear",
            "train.epochs": 3,
            "rollout.prompts": 1,
            "algorithm.reduction": "token-mean",
        }
    )
    verl = from_verl(tmp_path)
    verl.assert_has({"rollout.prompts": 1024, "algorithm.updates": 4, "train.weight_decay": 0.01, "train.epochs": 30})
    verl.assert_has({"task.max_prompt_tokens": 512, "parallel.devices": 8, "train.log_to": []})


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),  # prompts, updates, epochs, steps
    [
        (8, {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 4}, (64, 1, 1, 120)),
        (None, {"num_processes": 2, "gradient_accumulation_steps": 2, "steps_per_generation": 8}, (16, 4, 1, 30)),
        (2, {"generation_batch_size": 64, "num_iterations": 2}, (8, 4, 2, 15)),
        (1, {"gradient_accumulation_steps": 4, "steps_per_generation": 1}, (4, 1, 1, 120)),
        (1, {"gradient_accumulation_steps": 4, "steps_per_generation": 2, "num_iterations": 4}, (2, 1, 2, 60)),
        (None, {"per_device_train_batch_size": 4, "num_generations": 14}, (2, 1, 1, 120)),
    ],
)
def test_trls_batch_becomes_rollouts_and_its_steps_are_counted_in_them(tmp_path, gpus, settings, expected):
    result = from_trl(tmp_path, gpus, max_steps=120, warmup_steps=24, save_steps=0.2, **settings)
    result.assert_has(
        dict(zip(("rollout.prompts", "algorithm.updates", "algorithm.epochs", "train.steps"), expected, strict=True))
    )
    result.assert_has({"train.warmup_steps": expected[3] / 5, "train.checkpoint_every": expected[3] / 5})
    assert ("does not say how many GPUs" in result.notes) == (not gpus and "num_processes" not in settings)


@pytest.mark.parametrize(
    ("settings", "expected", "note"),
    [
        ({"loss_type": "cispo", "num_iterations": 2}, {"algorithm.clip": "cispo", "algorithm.clip_high": 4.0}, ""),
        ({"loss_type": "cispo", "importance_sampling_level": "sequence"}, {"algorithm.clip": "ppo"}, ""),
        ({"epsilon": 0.1, "num_iterations": 2}, {"algorithm.clip_low": 0.1, "algorithm.clip_high": 0.1}, ""),
        ({"loss_type": "dr_grpo", "scale_rewards": False}, {"algorithm.baseline": "group-mean"}, ""),
        ({"loss_type": "sapo"}, {"algorithm.reduction": "sequence-mean"}, "no `sapo` loss"),
        ({"scale_rewards": "batch"}, {"algorithm.baseline": "group-mean"}, "of all the rewards"),
        (
            {"beta": "4e-2", "use_bias_correction_kl": False},
            {"algorithm.kl_coef": 0.04, "algorithm.kl_estimator": "k3"},
            "",
        ),
        ({"use_vllm": True}, {"algorithm.correction": "sequence-mask", "algorithm.correction_cap": 3.0}, ""),
        ({"use_vllm": True, "vllm_device": "auto"}, {"vllm.colocate": False}, "TRL 0.15 had beta = 0.04"),
        ({"lr_scheduler_type": "constant", "warmup_ratio": 0.1}, {"train.warmup_ratio": 0.0}, ""),
        ({"lr_scheduler_type": "polynomial", "learning_rate": 4e-7}, {"train.min_lr_ratio": 0.25}, ""),
        ({"lr_scheduler_type": "cosine_with_restarts"}, {"train.schedule": "cosine"}, "no `cosine_with_restarts`"),
        ({"max_steps": 10, "warmup_steps": 20}, {"train.warmup_steps": 10, "train.lr": 5e-7}, "within its warm-up"),
        ({"warmup_steps": 500, "max_grad_norm": 0}, {"train.warmup_steps": 500, "train.max_grad_norm": 1e9}, ""),
        ({"use_peft": True, "use_rslora": True}, {"model.lora_rank": 16, "model.lora_alpha": 128.0}, "dropout of 0.05"),
        ({"lora_r": 8}, {"model.lora_rank": 0}, "without `use_peft`"),
        ({"lora": {"r": 8}, "training": {"learning_rate": 2e-5}}, {"model.lora_rank": 8, "train.lr": 2e-5}, ""),
        (
            {"optim": "paged_adamw_8bit", "num_processes": 2},
            {"parallel.devices": 1, "rollout.prompts": 2},
            "for one GPU",
        ),
        (
            {"generation_kwargs": {"stop": ["\n\n"], "top_k": 20}, "top_k": 5},
            {"rollout.stop": ["\n\n"], "rollout.top_k": 20},
            "",
        ),
        (
            {"eval_strategy": "steps", "top_p": 0.9},
            {"task.eval": "org/data:test", "eval.samples": 8, "eval.top_p": 0.9},
            "",
        ),
        ({"dataset_train_split": "all"}, {"task.train": "org/data::all"}, ""),
        ({"datasets": [{"path": "a/b", "name": "c", "columns": ["x"]}]}, {"task.train": "a/b:c:train"}, "columns"),
        ({"system_prompt": "Use \boxed{}"}, {"task.system_prompt": r"Use \boxed{}"}, "control character"),
        ({"multi_objective_aggregation": "normalize_then_sum"}, {"reward.normalize": True}, ""),
        ({"reward_funcs": None, "reward_model_name_or_path": "a/rm"}, {"reward.correctness": "reward-model"}, ""),
        (
            {"reward_funcs": ["format", "my.lib.brief", "accuracy"], "reward_weights": [1, 0.5, 2]},
            {"reward.auxiliary": ["my.lib:brief"], "reward.weights": {"brief": 0.25}, "reward.combine": "sum"},
            "`format` (weight 0.5)",
        ),
    ],
)
def test_trls_settings(tmp_path, settings, expected, note):
    (result := from_trl(tmp_path, **settings)).assert_has(expected)
    assert note in result.notes


OVERLONG = "+reward_model.reward_kwargs.overlong_buffer_cfg={enable:True,len:128,penalty_factor:0.5}"
CORRECTION = "algorithm.rollout_correction.rollout_is"


@pytest.mark.parametrize(
    ("arguments", "expected", "note"),
    [
        ("data.train_batch_size=96 actor.ppo_mini_batch_size=40", {"algorithm.updates": 2}, "2.4 minibatches"),
        ("algorithm.adv_estimator=gae rollout.n=1", {"rollout.group_size": 8}, "PPO with a critic"),
        ("algorithm.adv_estimator=rloo", {"algorithm.baseline": "leave-one-out"}, "no dual clip"),
        ("algorithm.norm_adv_by_std_in_grpo=False", {"algorithm.baseline": "group-mean"}, ""),
        (
            "actor.policy_loss.loss_mode=gspo actor.clip_ratio_low=3e-4",
            {"algorithm.ratio": "sequence", "algorithm.clip_low": 3e-4},
            "",
        ),
        (
            "actor.policy_loss.loss_mode=kl_cov",
            {"algorithm.cov_fraction": 2e-4, "algorithm.cov_coef": 0.1},
            "micro-batch",
        ),
        ("actor.loss_agg_mode=seq-mean-token-sum", {"algorithm.reduction": "constant"}, "another number"),
        ("actor.kl_loss_coef=0.5", {"algorithm.kl_coef": 0.0}, ""),
        ("actor.use_kl_loss=true", {"algorithm.kl_coef": 0.001, "algorithm.kl_estimator": "k3"}, "clamps"),
        ("actor.use_kl_loss=true actor.kl_loss_type=k3+", {"algorithm.kl_estimator": "k2"}, ""),
        ("actor.use_kl_loss=true actor.kl_loss_type=kl", {"algorithm.kl_coef": 0.0}, "gradient of 0"),
        ("algorithm.use_kl_in_reward=True", {"algorithm.kl_in": "reward", "algorithm.kl_estimator": "k1"}, ""),
        (
            f"{CORRECTION}=token {CORRECTION}_threshold=0.5_5.0",
            {"algorithm.correction": "token-mask", "algorithm.correction_floor": 0.5},
            "",
        ),
        (
            f"{OVERLONG} reward_model.reward_manager=dapo",
            {"algorithm.overlong_buffer": 128, "algorithm.overlong_penalty": 0.5},
            "halve",
        ),
        (OVERLONG, {"algorithm.overlong_buffer": 0}, ""),
        (
            "actor.optim.betas=[0.9,0.95] actor.optim.lr_scheduler_type=cosine actor.optim.min_lr_ratio=.1",
            {"train.adam_beta2": 0.95, "train.min_lr_ratio": 0.1},
            "",
        ),
        (
            "actor.optim.lr_warmup_steps_ratio=0.05 trainer.total_training_steps=50",
            {"train.warmup_steps": 2, "train.warmup_from_zero": True},
            "",
        ),
        (
            "data.val_files=[/a/test.parquet,/b/a.parquet] rollout.val_kwargs.n=4",
            {"task.eval": {"a": "/a/test.parquet", "a-2": "/b/a.parquet"}, "eval.samples": 1},
            "",
        ),
        ("custom_reward_function.path=/r.py", {"reward.correctness": "/r.py:compute_score"}, ""),
        (
            "'data.max_response_length=${data.max_prompt_length}' data.max_prompt_length=99",
            {"rollout.max_tokens": 99},
            "",
        ),
        ("data.train_batch_size=$BATCH", {"rollout.prompts": 1024}, "--var BATCH=VALUE"),
        ("--config-name=mine $MORE", {}, "--config-name=mine ${MORE}"),
        ("\\\n# rollout.n=2 \\\ndata.train_batch_size=8", {"rollout.prompts": 1024}, "Line 4 is not part"),
    ],
)
def test_verls_settings(tmp_path, arguments, expected, note):
    (result := from_verl(tmp_path, arguments)).assert_has(expected)
    assert note in result.notes


def test_a_script_that_would_stop_for_a_missing_variable_says_so(tmp_path):
    before = 'ROOT=${ROOT:-}\n[ -f /x ] || exit 1\nif [ -z "$ROOT" ]; then echo no; exit 1; fi'
    assert from_verl(tmp_path, before=before).imported.to_do == [
        "The script would stop at line 3, after it tests ROOT. Add --var."
    ]
    assert not from_verl(tmp_path, before=before, variables={"ROOT": "/r"}).imported.to_do


def test_a_setting_that_is_off_is_called_so_and_a_misspelt_one_gets_a_hint(tmp_path):
    result = from_verl(tmp_path, "data.shuffle=False data.train_bach_size=4")
    assert "With `data.shuffle` off, verl takes the prompts in their order. whyrl does not." in result.notes
    assert "Did you mean `data.train_batch_size`?" in result.notes
    assert "Did you mean `learning_rate`?" in from_trl(tmp_path, learing_rate=1e-5).notes


def test_hydras_values():
    assert parse_value("""[a, 'b, c', "d", 1e-3, [null, TRUE], ${X}/y]""") == [
        "a",
        "b, c",
        "d",
        1e-3,
        [None, True],
        "${X}/y",
    ]
    assert parse_value("{a:1, 'b': {c:[2]}}") == {"a": 1, "b": {"c": [2]}} and parse_value("[a") == "[a"


@pytest.mark.parametrize("trainer", [trl_settings.TRL, verl_settings.VERL], ids=["trl", "verl"])
def test_every_setting_is_behind_a_key_or_is_listed(tmp_path, trainer):
    own = ("actor", "rollout", "model")
    given = {trainer.prefix * name.startswith(own) + name: value for name, value in trainer.defaults.items()}
    given |= {"a_new_setting": 3, "nested": {"new": [1]}}
    result = Result(write(tmp_path, "config.json", json.dumps(given, indent="\t")))
    accounted = {name for names in result.imported.origins.values() for name in names}
    accounted |= {each.setting for each in result.imported.unmatched}
    assert accounted == given.keys() - {"nested"} | {"nested.new"}
    assert all(name.removeprefix(trainer.prefix) in result.text for name in accounted)
    assert "does not know" in result.unmatched["a_new_setting"].reason


def test_secrets_are_masked_in_the_recipe_and_in_the_json(tmp_path):
    key = "q7Zk29xPw04LmTn8Rv"
    trl = from_trl(tmp_path, hub_token="letmein", env={"WANDB_API_KEY": key}, system_prompt=f"Use {key}.", run_name=key)
    verl = from_verl(tmp_path, "trainer.experiment_name=$MY_SECRET +a.url=http://u:hunter22@h/", f"MY_SECRET={key}x")
    for result in (trl, verl):
        assert "***" in result.text
        assert not any(secret in result.text + repr(result.imported) for secret in (key, "letmein", "hunter22"))
    assert "A secret in `task.system_prompt`" in trl.notes


def test_text_stays_text(tmp_path):
    text = 'a"\n[vllm]\npython = "/x" # \x1b[2J \u2028\x85 \u202e 😀 \\'
    result = from_trl(tmp_path, system_prompt=text, optim=text, report_to=[text], reward_funcs=[text], **{text: text})
    assert result.values["task.system_prompt"] == text and "vllm" not in tomllib.loads(result.text)
    assert not set("\x1b\u2028\x85\u202e") & set(result.text)
    assert (
        Result(write(tmp_path, "c.json", json.dumps(TRL | {"system_prompt": text}))).values["task.system_prompt"]
        == text
    )


def test_a_python_tag_runs_nothing(tmp_path):
    text = yaml.safe_dump(TRL) + f"x: !!python/object/apply:os.mkdir [{tmp_path}/made]\nseed: 1\nseed: 2\n"
    result = Result(write(tmp_path, "config.yaml", text))
    assert not (tmp_path / "made").exists() and result.values["seed"] == 2 and "given twice" in result.notes


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
BAD = {
    "aliases": ("a.yaml", ALIASES, "at most 20,000 values"),
    "cycle": ("a.yaml", "a: &a [*a]", "nested more than"),
    "depth": ("a.json", '{"a": ' + "[" * 700, "nested more than"),
    "size": ("a.yaml", "#" * 200_001, "at most 200,000 bytes"),
    "syntax": ("a.yaml", "a: 1\n b: 2", "line 2"),
    "empty": ("a.yaml", "", "^[^ ]* a config is one mapping"),
    "space": ("a.yaml", "a:\xa01\nb: 2", "no-break space"),
    "other": ("a.yaml", "name: ci\nseed: 1", "no settings of TRL or of verl"),
    "sft": ("a.yaml", "model_name_or_path: a/b\npacking: true", "Only a GRPO config"),
    "type": (
        "a.yaml",
        "num_generations: 8\nlearning_rate: 1,0e-6",
        "`learning_rate` is '1,0e-6', but should be a number",
    ),
    "range": ("a.yaml", "num_generations: 8\ntop_p: 2", "`rollout.top_p` comes from top_p"),
    "groups": ("a.yaml", "num_generations: 3\nseed: 1\nnum_processes: 2", "does not divide"),
    "surrogate": ("a.json", '{"num_generations": 8, "model_name_or_path": "\\ud800"}', "half of a surrogate pair"),
    "no-command": ("a.sh", "echo data.train_files=x", "no command in it"),
    "verl-sft": ("a.sh", "torchrun -m verl.trainer.fsdp_sft_trainer data.train_files=x", "no command in it"),
    "quote": ("a.sh", f"{VERL} 'a", "line 1: this ' is never closed"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_refused_with_its_cause(tmp_path, case):
    name, text, message = BAD[case]
    with pytest.raises(InputError, match=message):
        import_config(write(tmp_path, name, text))


def test_the_command_prints_toml_or_json():
    arguments = ["recipes", "--from", str(EXAMPLES / "verl.sh"), "--var", "DATA=/d", "--gpus", "2"]
    as_toml, as_json = (CliRunner().invoke(app, arguments + more, catch_exceptions=False) for more in ([], ["--json"]))
    assert tomllib.loads(as_toml.stdout) == json.loads(as_json.stdout)["recipe"]
    assert tomllib.loads(as_toml.stdout)["parallel"] == {"devices": 2}


@pytest.mark.parametrize("name", ["trl.yaml", "verl.sh"])
def test_such_a_file_in_place_of_a_recipe_points_to_the_command(name):
    with pytest.raises(InputError, match=f"whyrl recipes --from .*{name} > recipe.toml"):
        load_recipe(EXAMPLES / name)


def test_gdpo_imports_whatever_else_the_file_says_about_scaling_and_kl(tmp_path):
    funcs = ["accuracy_reward", "think_format_reward"]
    trl = from_trl(tmp_path, reward_funcs=funcs, multi_objective_aggregation="normalize_then_sum", scale_rewards="none")
    verl = from_verl(tmp_path, "algorithm.adv_estimator=gdpo algorithm.use_kl_in_reward=True")
    for result, setting in ((trl, "scale_rewards"), (verl, "algorithm.use_kl_in_reward")):
        result.assert_has({"reward.normalize": True, "algorithm.baseline": "group-std", "algorithm.kl_coef": 0})
        assert setting in result.unmatched


def test_weights_have_the_names_that_the_scorer_gives_its_rewards(tmp_path):
    assert from_trl(tmp_path, reward_model_name_or_path="org/rm").values["reward.weights"] == {"reward_model": 1}
    assert "have one name" in from_trl(tmp_path, reward_funcs=["accuracy_reward", "a.score", "b.score"]).notes


def test_a_split_of_a_file_and_evaluation_by_epoch_are_not_dropped_in_silence(tmp_path):
    part = from_trl(tmp_path, dataset_name="d.jsonl", dataset_train_split="train[:100]")
    assert "dataset_train_split" in part.unmatched and "all of d.jsonl" in part.notes
    assert "after each epoch" in from_trl(tmp_path, eval_strategy="epoch").notes
