"""In the SWE environment an agent fixes a repository through a shell, and hidden tests grade the result."""
