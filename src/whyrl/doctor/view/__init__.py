"""`whyrl view` serves a live page, with a browser of the rollouts."""
