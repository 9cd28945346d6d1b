"""LLM-as-a-Verifier: a model reads a transcript, and the probabilities of its score letters become a number."""
