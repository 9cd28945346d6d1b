import pytest

from whyrl.doctor.logs.settings import read_saved_config, to_recipe_settings

WANTED = {"train.lr": 1e-6, "rollout.group_size": 4}
ALIASES = "l0: &l0 {}\n" + "".join(
    f"l{level}: &l{level} {{{', '.join(f'k{key}: *l{level - 1}' for key in range(30))}}}\n" for level in range(1, 9)
)


@pytest.mark.parametrize(
    "text",
    [
        "learning_rate: 1e-6\nnum_generations: 4  # per prompt\n",
        "trainer: {learning_rate: 1.0e-06, num_generations: 4}\n",
        "rate: &rate 1e-6\nlearning_rate: *rate\nnum_generations:\n  desc: null\n  value: 4\n",
        "notes: |\n  learning_rate: 5\nlearning_rate: 1e-6\nnum_generations: 4\n",
        "hook: !!python/object/apply:os.abort []\nlearning_rate: 1e-6\nnum_generations: 4\n",
        ALIASES + "learning_rate: 1e-6\nnum_generations: 4\n",
    ],
    ids=["block", "flow", "alias and W&B", "prose", "Python tag", "nested aliases"],
)
def test_yaml_in_any_style_gives_the_same_settings(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    assert to_recipe_settings(read_saved_config(tmp_path)) == WANTED


def test_a_file_that_is_not_yaml_gives_no_settings(tmp_path):
    (tmp_path / "config.yaml").write_text("learning_rate: [1e-6\n")
    assert read_saved_config(tmp_path) == {}
