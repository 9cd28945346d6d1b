"""This package estimates the memory that a recipe needs on given GPUs, from its models' configs alone."""
