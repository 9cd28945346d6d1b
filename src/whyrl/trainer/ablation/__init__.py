"""The arms of an ablation are trained here, as forks that pause at each look. `doctor/experiment` decides which."""
