"""What RL did to a model: `whyrl probe`."""
