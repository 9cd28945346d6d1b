"""Measuring the policy on what it is not trained on."""
