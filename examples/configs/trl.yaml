# A config for `trl grpo`. Translate it with: whyrl recipes --from examples/configs/trl.yaml --gpus 1
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: trl-lib/DeepMath-103K
reward_funcs: [accuracy_reward]
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
num_generations: 4
max_completion_length: 128
top_p: 0.95
max_steps: 40
learning_rate: 3e-6
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
warmup_steps: 0.1
adam_beta2: 0.95
min_p: 0.05
output_dir: out
