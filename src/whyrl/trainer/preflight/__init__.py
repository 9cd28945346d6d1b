"""The preflight checks find out whether a run can work, for `whyrl check` and at the start of `whyrl train`."""
