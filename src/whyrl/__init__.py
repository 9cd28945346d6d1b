"""RL post-training for language models that tells you what broke and why."""
