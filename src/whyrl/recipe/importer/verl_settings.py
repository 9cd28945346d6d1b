"""These are the defaults of verl's `ppo_trainer.yaml`, and what its other settings are about.

A name that begins with `actor.`, `rollout.`, `ref.` or `model.` stands under `actor_rollout_ref.`.
"""

from typing import Any

from whyrl.recipe.importer.translation import HARDWARE, NO_COUNTERPART, RECORDS, SourceTrainer

DEFAULTS: dict[str, Any] = {
    "model.path": "~/models/deepseek-llm-7b-chat",
    "model.custom_chat_template": None,
    "model.enable_gradient_checkpointing": True,
    "model.lora_rank": 0,
    "model.lora_alpha": 16,
    "model.target_modules": "all-linear",
    "model.exclude_modules": None,
    "model.lora_adapter_path": None,
    "data.train_files": "~/data/rlhf/gsm8k/train.parquet",
    "data.val_files": "~/data/rlhf/gsm8k/test.parquet",
    "data.train_max_samples": -1,
    "data.val_max_samples": -1,
    "data.prompt_key": "prompt",
    "data.max_prompt_length": 512,
    "data.filter_overlong_prompts": False,
    "data.truncation": "error",
    "data.max_response_length": 512,
    "data.train_batch_size": 1024,
    "data.gen_batch_size": None,
    "data.shuffle": True,
    "data.seed": None,
    "data.custom_cls.path": None,
    "reward.custom_reward_function.path": None,
    "reward.custom_reward_function.name": "compute_score",
    "reward.reward_manager.name": "naive",
    "reward.reward_model.enable": False,
    "reward.reward_model.model_path": None,
    "rollout.name": "???",
    "rollout.n": 1,
    "rollout.temperature": 1.0,
    "rollout.top_p": 1,
    "rollout.top_k": -1,
    "rollout.ignore_eos": False,
    "rollout.tensor_model_parallel_size": 2,
    "rollout.enable_rollout_routing_replay": False,
    "rollout.val_kwargs.n": 1,
    "rollout.val_kwargs.temperature": 0,
    "rollout.val_kwargs.top_p": 1.0,
    "rollout.val_kwargs.top_k": -1,
    "rollout.val_kwargs.do_sample": False,
    "rollout.multi_turn.enable": False,
    "actor.ppo_mini_batch_size": 256,
    "actor.ppo_epochs": 1,
    "actor.use_dynamic_bsz": False,
    "actor.ppo_max_token_len_per_gpu": 16384,
    "actor.clip_ratio_low": 0.2,
    "actor.clip_ratio_high": 0.2,
    "actor.clip_ratio_c": 3.0,
    "actor.loss_agg_mode": "token-mean",
    "actor.loss_scale_factor": None,
    "actor.entropy_coeff": 0,
    "actor.use_kl_loss": False,
    "actor.kl_loss_coef": 0.001,
    "actor.kl_loss_type": "low_var_kl",
    "actor.policy_loss.loss_mode": "vanilla",
    "actor.policy_loss.clip_cov_ratio": 0.0002,
    "actor.policy_loss.clip_cov_lb": 1.0,
    "actor.policy_loss.clip_cov_ub": 5.0,
    "actor.policy_loss.kl_cov_ratio": 0.0002,
    "actor.policy_loss.ppo_kl_coef": 0.1,
    "actor.optim.optimizer": "AdamW",
    "actor.optim.lr": 1e-6,
    "actor.optim.betas": [0.9, 0.999],
    "actor.optim.weight_decay": 0.01,
    "actor.optim.clip_grad": 1.0,
    "actor.optim.lr_scheduler_type": "constant",
    "actor.optim.lr_warmup_steps": -1,
    "actor.optim.lr_warmup_steps_ratio": 0.0,
    "actor.optim.min_lr_ratio": 0.0,
    "actor.optim.num_cycles": 0.5,
    "actor.optim.zero_indexed_step": True,
    "actor.fsdp_config.optimizer_offload": False,
    "algorithm.adv_estimator": "gae",
    "algorithm.norm_adv_by_std_in_grpo": True,
    "algorithm.use_kl_in_reward": False,
    "algorithm.kl_penalty": "kl",
    "algorithm.kl_ctrl.type": "fixed",
    "algorithm.kl_ctrl.kl_coef": 0.001,
    "algorithm.use_pf_ppo": False,
    "algorithm.filter_groups.enable": False,
    "algorithm.filter_groups.max_num_gen_batches": 0,
    "algorithm.rollout_correction.rollout_is": None,
    "algorithm.rollout_correction.rollout_is_threshold": 2.0,
    "algorithm.rollout_correction.rollout_rs": None,
    "algorithm.rollout_correction.bypass_mode": False,
    "algorithm.rollout_correction.rollout_is_batch_normalize": False,
    "distillation.enabled": False,
    "trainer.total_epochs": 30,
    "trainer.total_training_steps": None,
    "trainer.nnodes": 1,
    "trainer.n_gpus_per_node": 8,
    "trainer.save_freq": -1,
    "trainer.test_freq": -1,
    "trainer.max_actor_ckpt_to_keep": None,
    "trainer.logger": ["console", "wandb"],
    "trainer.val_only": False,
    "trainer.v1.trainer_mode": "sync",
}
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
# These are not in that file: they are added with a `+`, or belong to older versions or to the recipes beside verl.
OTHER_DEFAULTS: dict[str, Any] = {
    f"{OVERLONG}.enable": False,
    f"{OVERLONG}.len": 0,
    f"{OVERLONG}.penalty_factor": 1.0,
    "actor.optim.override_optimizer_config.eps": 1e-8,
    "actor.optim.min_lr": None,
    "actor.tis_imp_ratio_cap": -1,
    "actor.k_percent": None,
    "rollout.n_agent": 1,
    "rollout.stop": None,
    "rollout.response_length": None,  # It is `data.max_response_length` unless it is given.
}
RETIRED = ("actor.fsdp_config.grad_offload", "actor.ppo_micro_batch_size", "rollout.log_prob_micro_batch_size")

ALIASES = {
    "model.lora_rank": ("model.lora.rank",),
    "model.lora_alpha": ("model.lora.alpha",),
    "reward.custom_reward_function.path": ("custom_reward_function.path",),
    "reward.custom_reward_function.name": ("custom_reward_function.name",),
    "reward.reward_manager.name": ("reward_model.reward_manager",),
    "reward.reward_model.enable": ("reward_model.enable",),
    "reward.reward_model.model_path": ("reward_model.model.path",),
    "rollout.val_kwargs.temperature": ("rollout.val_temperature",),
    "rollout.val_kwargs.n": ("rollout.n_val",),
    "actor.clip_ratio_low": ("actor.clip_ratio",),
    "actor.clip_ratio_high": ("actor.clip_ratio",),
    "actor.optim.clip_grad": ("actor.grad_clip",),
    "actor.optim.lr_scheduler_type": ("actor.optim.lr_decay_style",),
    "actor.optim.override_optimizer_config.eps": ("actor.optim.eps",),
    "actor.fsdp_config.optimizer_offload": ("actor.megatron.optimizer_offload",),
    **{
        f"actor.policy_loss.{name}": (f"actor.{name}",)
        for name in ("loss_mode", "clip_cov_ratio", "clip_cov_lb", "clip_cov_ub", "ppo_kl_coef")
    },
    **{
        f"{OVERLONG}.{name}": (
            f"reward_model.reward_kwargs.overlong_buffer_cfg.{name}",
            f"reward_model.overlong_buffer.{name}",
        )
        for name in ("enable", "len", "penalty_factor")
    },
}
REASONS = {
    "These are verl's own bookkeeping": "*_target_ *.rollout_n rollout.prompt_length hydra.*",
    "whyrl has no critic": "critic.* trainer.*critic* algorithm.gamma algorithm.lam",
    "whyrl always evaluates before and after training": "trainer.val_before_train",
    "These belong to an environment, which `task.env` names": "rollout.multi_turn.* rollout.agent.* data.*tool*",
    RECORDS: """
        trainer.project_name trainer.experiment_name trainer.default_* trainer.log_* trainer.*_data_dir trainer.resume_*
        trainer.*ckpt* trainer.checkpoint_* trainer.esi_* *profil* actor.checkpoint.* rollout.trace.* *prometheus*
        rollout.disable_log_stats rollout.calculate_log_probs actor.calculate_* *overlong_buffer*.log
        *_metrics_interval""",
    NO_COUNTERPART: """
        *reward_kwargs.* *sandbox_fusion.* model.override_config.* *trust_remote_code data.image_* data.video_key
        data.audio_key data.mm_* *multi_modal* *freeze_vision* actor.tau_* algorithm.pf_ppo.* algorithm.kl_ctrl.horizon
        algorithm.kl_ctrl.target_kl algorithm.gdpo_* algorithm.filter_groups.metric actor.shuffle data.reward_fn_key
        data.validation_shuffle distillation.* model.external_lib model.tokenizer_path model.hf_config_path *.mtp*
        *.qat* rollout.quantization* actor.optim.override_* rollout.repetition_penalty model.lora.* *skip.* *.seed
        actor.data_loader_seed trainer.v1.* algorithm.rollout_correction.loss_type *rollout_rs_*
        actor.optim.optimizer_impl actor.optim.muon_* rollout.do_sample
        rollout.over_sample_rate actor.policy_loss.dro_beta reward.reward_manager.*""",
    HARDWARE: """
        *micro_batch_size* *max_token_len* *fsdp_config.* *megatron.* *veomni.* *torchtitan.* *parallel_size *strategy
        ref.* *remove_padding *use_fused_kernels *fused_kernel_* *use_liger *torch_compile *entropy_from_logits*
        *entropy_checkpointing *use_shm *pad_to_length *activation_offload model.tiled_mlp.* actor.use_prefix_grouper
        *use_dynamic_bsz hybrid_engine nccl_timeout ray_* transfer_queue.* model_engine *workers data.val_batch_size
        data.return_* trainer.balance_batch trainer.device trainer.ray_* trainer.use_* rollout.gpu_memory_utilization
        rollout.mode rollout.dtype rollout.enforce_eager rollout.free_cache_engine rollout.max_* rollout.enable_*
        rollout.load_format rollout.layered_summon rollout.engine_kwargs.* rollout.checkpoint_engine.* rollout.nnodes
        rollout.n_gpus_per_node rollout.cudagraph_* rollout.logprobs_mode rollout.scheduling_policy *full_determinism
        rollout.multi_stage_wake_up rollout.skip_tokenizer_init rollout.disaggregation.* reward*reward_model.*
        reward_model.rollout.* *use_reward_loop *bucket_megabytes
        actor.optim.total_training_steps algorithm.filter_groups.max_inflight_*""",
}

VERL = SourceTrainer("verl", "0.9.1", DEFAULTS | OTHER_DEFAULTS, ALIASES, REASONS, prefix="actor_rollout_ref.")
