"""`whyrl ablate` proves a cause by experiment: on a whyrl run, on another trainer's run, or as a sweep of a recipe."""
