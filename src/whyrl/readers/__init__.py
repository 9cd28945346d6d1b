"""Other frameworks' logs, and our own run folders, as `Run`s."""
