"""Each log format has a module here that turns a file's bytes into rows, under the log's own keys."""
