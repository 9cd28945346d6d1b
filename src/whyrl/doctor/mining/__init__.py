"""This package mines rollouts for the patterns that a reward teaches apart from correctness. Start at `miner.mine`."""
