"""This package reads and writes users' files, in the formats and with the flaws that real files have."""
