"""Will it fit? The memory that a recipe needs on given cards, from its models' configs alone."""
