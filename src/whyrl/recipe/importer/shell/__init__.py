"""These modules work out the words that a Bash script would pass to its commands. They start no process."""
