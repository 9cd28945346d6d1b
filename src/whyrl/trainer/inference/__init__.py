"""A sampler turns prompt tokens into completion tokens. This package holds the protocol and the in-process one."""
