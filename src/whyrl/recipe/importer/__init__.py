"""`whyrl recipes --from` translates a TRL config or a verl command line into a recipe. Nothing in the file is run."""
