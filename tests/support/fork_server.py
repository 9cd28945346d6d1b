"""The fork server imports this last, so that no forked process has to load what the first run of a process does."""

import gc

import chardet
from quick_process import speed_up

from whyrl.doctor.catalogue import entries

chardet.detect("é".encode() * 40)
entries()
gc.collect()
speed_up()
