"""Steps and values are read as their writer meant them, in any locale."""

import json

import pytest
from log_files import curve, read_one

from whyrl.errors import InputError

STEPS = [900, 950, 1000, 1050, 1250, 2000, 12500]
REWARDS = [0.25, 0.5, 0.969, 1.0, 1.406, 1.125, 0.062]
CURVE = dict(zip(STEPS, REWARDS, strict=True))

STEP_SPELLINGS = {
    "k": lambda step: f"{step / 1000:g}k" if step >= 1000 else str(step),
    "K": lambda step: f"{step / 1000:.2f}K",
    "spaced k": lambda step: f"{step / 1000:g} k",
    "M": lambda step: f"{step / 1e6:.5f}M",
    "commas": lambda step: f"{step:,}",
    "points": lambda step: f"{step:,}".replace(",", "."),
    "spaces": lambda step: f"{step:,}".replace(",", " "),
    "narrow spaces": lambda step: f"{step:,}".replace(",", "\u202f"),
    "apostrophes": lambda step: f"{step:,}".replace(",", "'"),
    "underscores": lambda step: f"{step:_}",
    "exponent": lambda step: f"{step:.3e}",
    "three decimals": lambda step: f"{step:.3f}",
    "of a total": lambda step: f"{step:,}/20,000",
}
LAYOUTS = {
    "line": ("", "step {} | reward: {}\n"),
    "equals": ("", "INFO step={} reward={} kl=0\n"),
    "csv": ("step;reward\n", "{};{}\n"),
    "markdown": ("| step | reward |\n|---|---|\n", "| {} | {} |\n"),
    "jsonl": ("", '{{"step": "{}", "reward": "{}"}}\n'),
    "dict": ("", "{{'step': '{}', 'reward': '{}'}}\n"),
}


def log_of(layout, steps, rewards):
    header, row = LAYOUTS[layout]
    return header + "".join(map(row.format, steps, rewards))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_spelling_of_a_step_is_read(tmp_path, layout):
    found = {
        name: curve(read_one(tmp_path, log_of(layout, map(spell, STEPS), REWARDS)))
        for name, spell in STEP_SPELLINGS.items()
    }
    assert found == dict.fromkeys(STEP_SPELLINGS, CURVE)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_decimal_comma_before_three_digits_follows_its_column(tmp_path, layout):
    rewards = [f"{reward:.3f}".replace(".", ",") for reward in REWARDS]
    assert curve(read_one(tmp_path, log_of(layout, STEPS, rewards))) == CURVE
    assert curve(read_one(tmp_path, log_of(layout, map(STEP_SPELLINGS["points"], STEPS), rewards))) == CURVE


@pytest.mark.parametrize(("reward", "length"), [("0.5", "1,024"), ("0,5", "1.024")])
def test_a_length_keeps_its_thousands(tmp_path, reward, length):
    lengths = ["980", length, "995"]
    log = "".join(f"step {step} | reward: {reward} | response_length: {lengths[step]}\n" for step in range(3))
    assert curve(read_one(tmp_path, log), "response_length") == {0: 980, 1: 1024, 2: 995}


def test_an_ambiguous_comma_is_not_guessed(tmp_path):
    with pytest.raises(InputError, match="'1,250', whose comma may be a decimal mark or group thousands"):
        read_one(tmp_path, log_of("line", [1, 2, 3], ["1,250", "1,375", "2,125"]))


def test_steps_that_were_rounded_to_one_value_stay_apart(tmp_path):
    steps = range(960, 1300, 20)
    printed = [f"{step / 1000:.1f}k" if step >= 1000 else step for step in steps]
    assert curve(read_one(tmp_path, log_of("line", printed, steps))) == {step: step for step in steps}


def test_json_object_keys_may_be_steps_in_any_notation(tmp_path):
    document = {STEP_SPELLINGS["k"](step): {"reward": reward} for step, reward in CURVE.items()}
    assert curve(read_one(tmp_path, json.dumps(document))) == CURVE
