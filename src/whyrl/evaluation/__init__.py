"""These commands measure models outside training: `eval`, `compare`, `promote`, `probe` and `vet`."""
