"""The probes of `whyrl probe` measure what training changed in a model."""
