"""Verifiers, and ways to combine them."""
