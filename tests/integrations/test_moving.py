"""Check what the importer and docs/trl-and-verl.md rely on against the installed TRL."""

from dataclasses import fields

import pytest
import yaml
from markdown_pages import code_blocks
from trl import GRPOConfig, ModelConfig
from trl.scripts.grpo import GRPOScriptArguments

from whyrl.recipe.importer.convert import import_config
from whyrl.recipe.importer.translation import NOT_KNOWN, Translation
from whyrl.recipe.importer.trl_settings import DEFAULTS, TRL

INSTALLED = {
    field.name: field.default for each in (GRPOConfig, ModelConfig, GRPOScriptArguments) for field in fields(each)
}
TABLES = ("generation_kwargs", "chat_template_kwargs", "lr_scheduler_kwargs", "model_init_kwargs")


def test_the_importers_defaults_are_the_installed_ones():
    assert {name: INSTALLED[name] for name in DEFAULTS} == DEFAULTS


def test_the_importer_translates_or_explains_every_installed_field():
    given = {f"{name}.entry" if name in TABLES else name: 1 for name in INSTALLED if not name.startswith("_")}
    assert [name for name, why in Translation(TRL, "", given).unmatched().items() if why == NOT_KNOWN] == []


@pytest.mark.parametrize("batch", [{}, {"steps_per_generation": 12}, {"generation_batch_size": 96}])
def test_a_rollout_is_trls_generation_batch(tmp_path, batch):
    settings = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 4, "num_generations": 3} | batch
    config = GRPOConfig(str(tmp_path), bf16=False, **settings)
    (tmp_path / "config.json").write_text(config.to_json_string())
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    for name in ("config.json", "config.yaml"):
        recipe = import_config(tmp_path / name, gpus=1).recipe
        assert recipe["rollout"]["prompts"] * recipe["rollout"]["group_size"] == config.generation_batch_size
        assert recipe["algorithm"].get("updates", 1) * 4 == config.steps_per_generation


def test_the_callback_example_trains_and_writes_a_report(byte_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = [block for block in code_blocks("docs/trl-and-verl.md", "python") if "DoctorCallback" in block]
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(byte_model)), {})
    assert (tmp_path / "runs/trl/report.html").is_file()
