"""What an ablation tries, and how it judges the arms. `whyrl ablate` and the guard supply the training."""
