"""These are the defaults of TRL's `GRPOConfig`, `ModelConfig` and `trl grpo`, and what its other settings are about."""

from typing import Any

from whyrl.recipe.importer.translation import HARDWARE, NO_COUNTERPART, RECORDS, SourceTrainer

DEFAULTS: dict[str, Any] = {
    "model_name_or_path": None,
    "model_revision": None,
    "use_peft": False,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "lora_target_modules": None,
    "lora_modules_to_save": None,
    "use_rslora": False,
    "use_dora": False,
    "load_in_4bit": False,
    "load_in_8bit": False,
    "bf16": None,
    "fp16": False,
    "use_cpu": False,
    "activation_checkpointing": None,
    "dataset_name": None,
    "dataset_config": None,
    "dataset_train_split": "train",
    "dataset_test_split": "test",
    "shuffle_dataset": True,
    "reward_funcs": None,
    "reward_weights": None,
    "reward_model_name_or_path": None,
    "multi_objective_aggregation": "sum_then_normalize",
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "generation_batch_size": None,
    "steps_per_generation": None,
    "num_generations": 8,
    "num_generations_eval": None,
    "num_iterations": 1,
    "max_completion_length": 512,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": None,
    "repetition_penalty": 1.0,
    "vllm_structured_outputs_regex": None,
    "loss_type": "dapo",
    "scale_rewards": "group",
    "importance_sampling_level": "token",
    "epsilon": 0.2,
    "epsilon_high": None,
    "delta": None,
    "beta": 0.0,
    "use_bias_correction_kl": True,
    "entropy_coef": 0.0,
    "use_adaptive_entropy": False,
    "top_entropy_quantile": 1.0,
    "off_policy_mask_threshold": None,
    "sync_ref_model": False,
    "mask_truncated_completions": False,
    "router_aux_loss_coef": None,
    "use_vllm": False,
    "vllm_mode": "colocate",
    "vllm_tensor_parallel_size": 1,
    "vllm_importance_sampling_correction": True,
    "vllm_importance_sampling_mode": "sequence_mask",
    "vllm_importance_sampling_clip_max": 3.0,
    "vllm_importance_sampling_clip_min": None,
    "max_steps": -1,
    "num_train_epochs": 3.0,
    "learning_rate": 1e-6,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0,
    "optim": "adamw_torch_fused",
    "weight_decay": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
    "neftune_noise_alpha": None,
    "seed": 42,
    "save_strategy": "steps",
    "save_steps": 500,
    "save_total_limit": None,
    "eval_strategy": "no",
    "eval_steps": None,
    "logging_steps": 10,
    "report_to": "none",
    "resume_from_checkpoint": None,
}
# These are not fields of those classes: they are older ones, entries of a dict, open-r1's, or `accelerate`'s.
OTHER_DEFAULTS: dict[str, Any] = dict.fromkeys(
    (
        "warmup_ratio",
        "max_prompt_length",
        "num_processes",
        "system_prompt",
        "chat_template",
        "dataset_prompt_column",
        "datasets",
        "lr_scheduler_kwargs.min_lr",
        "lr_scheduler_kwargs.min_lr_rate",
        "generation_kwargs.stop",
    )
) | {
    "lr_scheduler_kwargs.num_cycles": 0.5,
    "lr_scheduler_kwargs.power": 1.0,
    "lr_scheduler_kwargs.lr_end": 1e-7,
}
# TRL or transformers had these once. A config that gives one was written for other defaults.
RETIRED = ("max_prompt_length", "vllm_device", "torch_dtype", "overwrite_output_dir", "evaluation_strategy")
EARLY_DEFAULTS = {"beta": 0.04, "temperature": 0.9, "max_completion_length": 256, "loss_type": "grpo"}  # of TRL 0.15

# Some of these are TRL's older names, and the others are common in training scripts with a config of their own.
ALIASES = {
    "model_name_or_path": ("model_name", "model_id", "model", "model.name", "model.name_or_path"),
    "model_revision": ("model_init_kwargs.revision",),
    "activation_checkpointing": ("gradient_checkpointing",),
    "dataset_name": ("dataset_id_or_path", "dataset", "dataset.name", "dataset.path"),
    "dataset_config": ("dataset_config_name", "dataset.config"),
    "dataset_train_split": ("dataset_splits", "dataset_split", "dataset.split"),
    "use_peft": ("use_lora", "lora.enabled"),
    "lora_r": ("lora_rank", "lora.r", "lora.rank"),
    "lora_alpha": ("lora.alpha", "lora.lora_alpha"),
    "lora_dropout": ("lora.dropout", "lora.lora_dropout"),
    "lora_target_modules": ("lora.target_modules",),
    "datasets": ("dataset_mixture.datasets",),
    "eval_strategy": ("evaluation_strategy",),
    "vllm_importance_sampling_clip_max": ("vllm_importance_sampling_cap",),
    "vllm_structured_outputs_regex": ("vllm_guided_decoding_regex",),
    "generation_kwargs.stop": ("generation_kwargs.stop_strings",),
}
REASONS = {
    "whyrl keeps an fp32 copy of each trained weight, and computes in `model.precision`": """
        dtype torch_dtype model_init_kwargs.dtype model_init_kwargs.torch_dtype tf32 bf16_full_eval fp16_full_eval""",
    "These are fixed in whyrl: it has no dropout, keeps every column, and evaluates before and after training": """
        disable_dropout remove_unused_columns do_train do_eval do_predict eval_on_start eval_delay lora_task_type""",
    "whyrl starts its own servers, unless `vllm.urls` names some that were started for it": "vllm_server_*",
    NO_COUNTERPART: """
        sapo_* vespo_* ref_model_* entropy_coef_* entropy_target generation_kwargs.* lr_scheduler_kwargs.* optim_*
        chat_template_kwargs.* trust_remote_code model_init_kwargs.trust_remote_code cast_lm_head_to_fp32 data_seed
        max_tool_calling_iterations label_* load_best_model_at_end metric_for_best_model greater_is_better
        lora_target_parameters train_sampling_strategy length_column_name ignore_data_skip test_split_size
        dataset_mixture.* env.* pad_token eos_token""",
    HARDWARE: """
        vllm_* *_checkpointing_kwargs* attn_implementation model_init_kwargs.* use_liger* liger_* torch_* deepspeed*
        fsdp* ddp_* dataloader_* per_device_eval_batch_size eval_accumulation_steps ds3_* *transformers_* use_cache
        cache_implementation pad_to_multiple_of auto_find_batch_size accelerat* parallelism_config* local_rank
        average_tokens_across_devices bnb_* use_bnb_* *streaming dataset_num_proc ignore_bias_buffers mixed_precision
        full_determinism eval_do_concat_batches eval_use_gather_object batch_eval_metrics num_machines""",
    RECORDS: """
        *output_dir log* hub_* push_to_hub* run_name project wandb_* trackio_* save_* disable_tqdm debug include_*
        num_completions_to_print skip_memory_metrics prediction_loss_only enable_jit_checkpoint restore_callback_*
        overwrite_hub_revision _wandb*""",
}

TRL = SourceTrainer("TRL", "1.20.0", DEFAULTS | OTHER_DEFAULTS, ALIASES, REASONS)
