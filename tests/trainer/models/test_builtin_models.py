"""These test the models that are built on first use."""

from whyrl.trainer.models import builtin, tiny_models


def test_building_a_model_is_announced_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tiny_models, "build_model", lambda spec, folder: None)
    assert builtin.builtin_model("builtin:moe") == builtin.builtin_model("builtin:moe")
    printed = capsys.readouterr()
    assert printed.err.count("Building `builtin:moe`") == 1 and not printed.out
