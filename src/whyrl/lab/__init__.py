"""The lab reproduces RL failures: it trains a tiny model with the real trainer, breaks the run, and then fixes it."""
