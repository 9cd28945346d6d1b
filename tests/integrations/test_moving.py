"""Check what docs/trl-and-verl.md relies on against the installed TRL and the recipe's schema.

If one of the first three tests fails, update that page together with the data here.
"""

from dataclasses import fields
from fnmatch import fnmatch

from markdown_pages import code_blocks
from trl import GRPOConfig

from whyrl.recipe.load import DEFAULTS

TRL_DEFAULTS = {
    "generation_batch_size": None,
    "num_generations": 8,
    "max_completion_length": 512,
    "temperature": 1.0,
    "max_tool_calling_iterations": None,
    "chat_template_kwargs": None,
    "steps_per_generation": None,
    "num_iterations": 1,
    "loss_type": "dapo",
    "scale_rewards": "group",
    "importance_sampling_level": "token",
    "epsilon": 0.2,
    "epsilon_high": None,
    "mask_truncated_completions": False,
    "beta": 0.0,
    "use_bias_correction_kl": True,
    "entropy_coef": 0.0,
    "vllm_importance_sampling_mode": "sequence_mask",
    "vllm_importance_sampling_clip_max": 3.0,
    "vllm_importance_sampling_clip_min": None,
    "reward_weights": None,
    "router_aux_loss_coef": None,
    "max_steps": -1,
    "learning_rate": 1e-06,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "per_device_train_batch_size": 8,
    "activation_checkpointing": None,
    "bf16": None,
    "seed": 42,
    "save_steps": 500,
    "save_total_limit": None,
    "eval_steps": None,
    "num_generations_eval": None,
    "report_to": "none",
    "use_vllm": False,
    "vllm_mode": "colocate",
    "vllm_server_base_url": None,
    "vllm_server_timeout": 240.0,
    "vllm_tensor_parallel_size": 1,
    "vllm_gpu_memory_utilization": 0.3,
    "fsdp": None,
}
# The page covers these in its notes, or says that they have no counterpart.
TRL_OTHER_FIELDS = [
    "vllm_importance_sampling_correction",
    "vllm_enable_sleep_mode",
    "vllm_server_host",
    "vllm_server_port",
    "vllm_max_model_length",
    "vllm_model_impl",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "generation_kwargs",
    "vllm_structured_outputs_regex",
    "sapo_*",
    "vespo_*",
    "delta",
    "top_entropy_quantile",
    "off_policy_mask_threshold",
    "multi_objective_aggregation",
    "sync_ref_model",
    "ref_model_*",
    "use_adaptive_entropy",
    "entropy_coef_*",
    "entropy_target",
    "trust_remote_code",
    "cast_lm_head_to_fp32",
    "model_init_kwargs",
    "disable_dropout",
    "shuffle_dataset",
    "log_completions",
    "remove_unused_columns",
]
# These are deprecated, or concern how TRL lays out batches, generates and logs.
TRL_INTERNAL_FIELDS = [
    "log_*",
    "num_completions_to_print",
    "pad_to_multiple_of",
    "cache_implementation",
    "*transformers_*",
    "ds3_gather_for_generation",
    "vllm_group_port",
    "vllm_importance_sampling_cap",
    "_*",
]
RECIPE_DEFAULTS = {
    "algorithm.baseline": "group-std",
    "algorithm.clip_high": 0.2,
    "algorithm.clip_low": 0.2,
    "algorithm.correction": "none",
    "algorithm.correction_cap": 2.0,
    "algorithm.correction_floor": 0.0,
    "algorithm.cov_coef": 1.0,
    "algorithm.cov_fraction": 0.0002,
    "algorithm.cov_high": 5.0,
    "algorithm.cov_low": 1.0,
    "algorithm.entropy_coef": 0.0,
    "algorithm.epochs": 1,
    "algorithm.kl_coef": 0.0,
    "algorithm.kl_estimator": "k3-corrected",
    "algorithm.kl_in": "loss",
    "algorithm.mask_truncated": False,
    "algorithm.name": "grpo",
    "algorithm.ratio": "token",
    "algorithm.reduction": "sequence-mean",
    "algorithm.sampling": "plain",
    "algorithm.updates": 1,
    "eval.every": 0,
    "eval.samples": 1,
    "eval.temperature": 0.0,
    "learner.offload": False,
    "model.chat_template_kwargs": {},
    "model.gradient_checkpointing": False,
    "model.lora_alpha": 32.0,
    "model.lora_rank": 0,
    "model.precision": "auto",
    "moe.balance_coef": 0.0,
    "moe.replay": False,
    "parallel.devices": 1,
    "reward.correctness": "math",
    "reward.weights": {},
    "rollout.group_size": 8,
    "rollout.max_tokens": 512,
    "rollout.max_tool_chars": 4000,
    "rollout.max_turns": 4,
    "rollout.prompts": 8,
    "rollout.temperature": 1.0,
    "sampler.engine": "local",
    "seed": 0,
    "task.prompt_column": "",
    "train.checkpoint_every": 50,
    "train.keep_checkpoints": 2,
    "train.log_to": [],
    "train.lr": 1e-06,
    "train.max_grad_norm": 1.0,
    "train.micro_batch_tokens": 2048,
    "train.schedule": "constant",
    "train.steps": 100,
    "train.warmup_steps": 0,
    "train.weight_decay": 0.0,
    "vllm.args": [],
    "vllm.colocate": False,
    "vllm.tensor_parallel": 1,
    "vllm.timeout": 1800.0,
    "vllm.urls": [],
}
RECIPE_KEYS_WITHOUT_A_STATED_DEFAULT = ["model.name", "task.train", "task.eval"]


def test_trls_fields_and_defaults_are_the_installed_ones():
    installed = {field.name: field.default for field in fields(GRPOConfig)}
    assert {name: installed[name] for name in TRL_DEFAULTS} == TRL_DEFAULTS


def test_every_grpo_field_is_translated_or_has_no_counterpart():
    known = [*TRL_DEFAULTS, *TRL_OTHER_FIELDS, *TRL_INTERNAL_FIELDS]
    assert [name for name in GRPOConfig.__annotations__ if not any(fnmatch(name, each) for each in known)] == []


def test_the_recipe_keys_and_defaults_are_the_schemas():
    assert {key: DEFAULTS[key] for key in RECIPE_DEFAULTS} == RECIPE_DEFAULTS
    assert set(RECIPE_KEYS_WITHOUT_A_STATED_DEFAULT) <= DEFAULTS.keys()


def test_the_callback_example_trains_and_writes_a_report(byte_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = [block for block in code_blocks("docs/trl-and-verl.md", "python") if "DoctorCallback" in block]
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(byte_model)), {})
    assert (tmp_path / "runs/trl/report.html").is_file()
