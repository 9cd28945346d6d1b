"""Failures reproduced: a tiny model, trained by the real trainer, broken and then fixed."""
