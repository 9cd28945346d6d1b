"""Stock Hugging Face models, and the fast paths through them that the sampler and the learner share."""
