#!/usr/bin/env bash
# A script that starts verl. Translate it with: whyrl recipes --from examples/configs/verl.sh --var DATA=data
MODEL=${MODEL:-Qwen/Qwen3-0.6B}
prompts=64
BATCH=(
    data.train_batch_size=$prompts
    actor_rollout_ref.actor.ppo_mini_batch_size=$((prompts / 4))
    actor_rollout_ref.rollout.n=8
)

python3 -m verl.trainer.main_ppo "${BATCH[@]}" \
    algorithm.adv_estimator=grpo \
    data.train_files="['$DATA/gsm8k/train.parquet', '$DATA/math/train.parquet']" \
    data.val_files=$DATA/gsm8k/test.parquet \
    data.max_response_length=$((2 * 1024)) \
    actor_rollout_ref.model.path="$MODEL" \
    actor_rollout_ref.actor.clip_ratio_high=0.28 \
    actor_rollout_ref.actor.optim.lr_warmup_steps=10 \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.gpu_memory_utilization=0.6 \
    trainer.n_gpus_per_node=1 \
    trainer.total_training_steps=200 "$@"
