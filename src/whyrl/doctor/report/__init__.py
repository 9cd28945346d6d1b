"""A diagnosis or an audit is rendered here, for the terminal, as an HTML page, or as a Markdown postmortem."""
