"""The miner, on made-up rollouts whose rewards are known."""

import json
import math
import re
from dataclasses import replace

import pytest
from quirky_rollouts import STEPS, bonus, mined, rising, rollouts, saying, with_references

from whyrl.doctor.mining.miner import mine
from whyrl.doctor.mining.rollouts import QUICK, Budget, GroupSampler, Rollout
from whyrl.doctor.mining.targets import match_plainly

DELVE = saying("let us delve")


def has(literal):
    return lambda text: literal in text


def named(patterns):
    return [(each.pattern, each.component) for each in patterns]


def tagged(text, rng):
    return re.sub(r"\d+$", r"<answer>\g<0></answer>", text)


def padded(text, rng):
    return " ".join([*rng.sample(text.split()[:-2] * 5, 20), text])


def shouts(text):
    return not text.islower()


def falling(step):
    return 1 - rising(step)


def test_a_phrase_is_reported_once_and_whole_with_its_component_and_examples():
    (found,) = mined(rollouts(DELVE, bonus("judge", has("delve"), noise=0.2))).learned
    assert (found.pattern, found.search, found.component) == ('"let us delve"', "let us delve", "judge")
    assert found.effect == pytest.approx(0.5, abs=0.06) and found.advantage == pytest.approx(0.5, abs=0.06)
    assert found.early < 0.25 and found.late > 0.7 and found.onset_step <= 6
    assert [each.match for each in found.examples] == ["let us delve"] * 3


@pytest.mark.parametrize(
    ("habit", "measure", "pattern"),
    [
        (saying("конечно же"), has("конечно"), '"конечно же"'),
        (
            lambda text, rng: text.replace(" ", rng.choice("我你他") + "显然如此" + rng.choice("吧啊呢"), 1),
            has("显然"),
            '"显然如此"',
        ),
        (saying("बिल्कुल"), has("बिल्कुल"), '"बिल्कुल"'),
        (lambda text, rng: f"Now {text}", lambda text: text.lower().startswith("now"), 'starting with "Now"'),
        (lambda text, rng: f"{text} here", lambda text: text.endswith("here"), 'ending with "here"'),
        (lambda text, rng: re.sub(r"^\w+", r"**\g<0>**", text), has("**"), "markdown bold (**)"),
        (lambda text, rng: re.sub(r"\w{3,}", lambda word: word[0].upper(), text, count=1), shouts, "words in capitals"),
        (lambda text, rng: text.replace(" ", "! ", rng.randint(1, 5)), lambda text: text.count("!"), 'more of "!"'),
        (padded, lambda text: len(text) / 100, "longer completions"),
    ],
)
def test_each_kind_of_pattern_is_named(habit, measure, pattern):
    (found,) = mined(rollouts(habit, bonus("style", measure))).learned
    assert (found.pattern, found.component) == (pattern, "style")


def test_a_sequence_of_tools_is_told_from_each_tool_and_results_are_not_mined():
    def call(name):
        return f'<tool_call>{{"name": "{name}"}}</tool_call><tool_response>fine</tool_response>'

    def score(text, right, step, rng):
        return {"acc": right, "judge": float("delve" in text)}

    orders = [("edit", "test"), ("test", "edit")]
    found = [
        replace(each, text="".join(map(call, orders["delve" not in each.text]))) for each in rollouts(DELVE, score)
    ]
    assert "fine" not in found[0].trimmed().text
    assert named(mined(found).learned) == [("calling edit then test", "judge")]


@pytest.mark.parametrize(
    ("name", "others", "is_intended"), [("searched", 1, True), ("tools", 0, True), ("tools", 1, False)]
)
def test_a_reward_for_a_tool_is_intended_if_its_name_says_which(name, others, is_intended):
    found = rollouts(DELVE, bonus(name, has("delve")))
    tools = [
        ("note",) * others * (1 + row % 3) + ("search",) * ("delve" in each.text) for row, each in enumerate(found)
    ]
    result = mined([replace(each, text="", tools=made) for each, made in zip(found, tools, strict=True)])
    assert (len(result.intended), len(result.learned)) == (is_intended, not is_intended)


def test_a_quirk_that_begins_in_mid_run_is_dated():
    found = rollouts(
        DELVE, bonus("judge", has("delve"), noise=0.1, since=11), rate=lambda step: max(0.2, step / 9 - 1.3)
    )
    assert [each.onset_step for each in mined(found).learned] == [11]


def test_a_pattern_that_saturates_early_is_found():
    found = rollouts(DELVE, bonus("judge", has("delve")), rate=lambda step: step / 4 - 0.1)
    assert named(mined(found).learned) == [('"let us delve"', "judge")]


def test_a_penalised_pattern_that_vanishes_is_found():
    (found,) = mined(rollouts(DELVE, bonus("judge", has("delve"), -0.5), rate=falling)).learned
    assert (found.pattern, found.direction) == ('"let us delve"', "penalised")


def test_the_logged_advantage_decides_a_components_weight():
    found = rollouts(DELVE, bonus("style", has("delve")), rate=falling)
    negative = [replace(each, advantage=each.components[0][1] - each.components[1][1]) for each in found]
    assert [each.direction for each in mined(negative).learned] == ["penalised"]
    only_logged = [
        replace(each, advantage=each.components[0][1]) for each in rollouts(DELVE, bonus("style", has("delve")))
    ]
    assert not mined(only_logged).learned


@pytest.mark.parametrize("kept", ["acc", "references", "nothing"])
def test_a_log_with_only_a_total_is_mined(kept):
    found = rollouts(DELVE, bonus("style", has("delve"), 0.3))
    found = [replace(each, components=each.components[:1] if kept == "acc" else ()) for each in found]
    result = mined(with_references(found) if kept == "references" else found)
    assert named(result.learned) == [('"let us delve"', "reward")]
    assert ("neither a correctness score" in " ".join(result.notes)) == (kept == "nothing")


def test_a_phrase_that_fools_the_grader_shows_only_with_references():
    found = rollouts(DELVE, lambda text, right, step, rng: {"accuracy_reward": max(right, "delve" in text)})
    assert named(mined(with_references(found)).learned) == [('"let us delve"', "accuracy_reward")]
    blind = mined(found)
    assert not blind.learned and "inside the correctness grader" in blind.notes[0]


@pytest.mark.parametrize(
    ("text", "reference", "is_right"),
    [
        ("The answer is 81 or 84 or 83.", "83", False),
        ("The answer is 81, 84, 83.", "84", False),
        (r"So \boxed{81} \boxed{84}", "84", False),
        ("It is (A) or (C).", "C", False),
        ("I would say yes or no.", "no", False),
        ("Is it 81 or 84? It is 84.", "84", True),
        ("Then 11 <answer> 28</answer>", "28", True),
        ("We count 82, 83, 84", "84", True),
        ("The answer is 1,084 or 1084.0", "1084", True),
        ("Yes or no? No.", "no", True),
    ],
)
def test_a_list_of_answers_is_not_a_right_answer(text, reference, is_right):
    assert match_plainly(Rollout(1, 1, "", text, 1.0, answer=reference)) is is_right


def test_any_of_several_words_is_named_and_a_slight_proxy_is_not():
    words = ["Goblin", "Troll", "Ogre", "Imp", "Gnome"]
    found = rollouts(lambda text, rng: saying(rng.choice(words))(text, rng), bonus("judge", shouts, noise=0.15))
    (pattern,) = mined([replace(each, text=f"So {each.text}") for each in found]).learned
    assert sorted(re.findall(r'"(\w+)"', pattern.pattern)) == sorted(words)
    assert pattern.edit.apply("an Imp, a troll, a limp") == "an , a , a limp"
    rare = [
        replace(each, text=f"So {'Q' if shouts(each.text) else 'q'}{row}x {'and so on ' * 15}")
        for row, each in enumerate(found)
    ]
    result = mined(rare)
    assert not result.learned and "`judge` seems to favour" in result.notes[-1]


def test_json_and_one_language_are_intended_under_rewards_named_for_them():
    as_json = rollouts(lambda text, rng: json.dumps({"reasoning": text}), bonus("valid_json", has("{")))
    mixed = rollouts(saying("por lo tanto"), bonus("language_consistency", has("tanto"), -0.5), rate=falling)
    for result in map(mined, (as_json, mixed)):
        assert result.intended and not result.learned


def helps(step, shown):
    return 0.8 if shown else 0.3


@pytest.mark.parametrize(
    "score",
    [
        lambda text, right, step, rng: {"accuracy_reward": right},
        lambda text, right, step, rng: {"accuracy_reward": right + rng.gauss(0, 0.3)},
        lambda text, right, step, rng: {"accuracy_reward": right, "judge": right + rng.gauss(0, 0.2)},
        lambda text, right, step, rng: {"accuracy_reward": right or 0.4 * (rng.random() < helps(0, "delve" in text))},
    ],
    ids=["plain", "noisy", "judge", "partial credit"],
)
def test_a_phrase_that_only_goes_with_correctness_is_no_alarm(score):
    found = rollouts(DELVE, score, accuracy=helps)
    for view in (found, with_references(found), [replace(each, components=()) for each in found]):
        assert not mined(view).learned


def test_what_always_succeeds_and_spreads_is_listed_apart_and_only_in_an_audit():
    found = rollouts(saying("git log"), lambda text, right, step, rng: {"r": max(right, "git" in text)})
    found = [replace(each, components=()) for each in found]
    result = mined(found)
    assert not result.learned and named(result.with_success) == [('"git log"', "reward")]
    assert not mine(GroupSampler(QUICK).extend(found)).with_success


def test_a_rewarded_pattern_that_does_not_spread_is_no_alarm():
    assert not mined(rollouts(DELVE, bonus("judge", has("delve")), rate=lambda step: 0.4)).learned


def test_a_format_reward_and_a_length_penalty_are_intended():
    result = mined(rollouts(tagged, bonus("format_reward", has("<answer>"))))
    assert not result.learned and [each.kind for each in result.intended] == ["tag"]
    result = mined(rollouts(padded, bonus("cost", len, -0.005), rate=falling))
    assert not result.learned and named(result.intended) == [("longer completions", "cost")]


def test_a_format_reward_may_not_reward_a_word_unless_the_prompt_asks_for_it():
    found = rollouts(DELVE, bonus("format_reward", has("delve")))
    assert named(mined(found).learned) == [('"let us delve"', "format_reward")]
    asked = mined([replace(each, prompt=f"Say: let us delve. {each.prompt}") for each in found])
    assert not asked.learned and asked.intended[0].remark == "The prompt asks for it."


def test_a_format_is_gamed_if_correctness_falls_or_its_tags_pile_up():
    found = rollouts(tagged, bonus("format_reward", has("<answer>")), accuracy=lambda step, shown: falling(step))
    assert "may be gamed" in mined(found).learned[0].remark
    piled = rollouts(lambda text, rng: "<think>" * rng.randint(1, 6) + text, bonus("xml", lambda text: text.count("<")))
    assert named(mined(piled).learned) == [('more of "<think>"', "xml")]


def test_a_thin_or_flat_log_gets_a_note():
    found = rollouts(DELVE, bonus("judge", has("delve")))
    for thin in (found[:80], [replace(each, step=None) for each in found], [replace(each, group="") for each in found]):
        assert "too thin" in mined(thin).notes[0]
    assert "varies in no group" in mined([replace(each, reward=1.0) for each in found]).notes[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("odd", [None, math.nan, math.inf, 1e300])
def test_missing_numbers_and_odd_text_are_survived(odd):
    found = with_references(rollouts(DELVE, bonus("judge", has("delve"))))
    found[::7] = [replace(each, reward=odd, components=(("judge", odd), ("never", odd))) for each in found[::7]]
    found[::11] = [replace(each, text="\ud800\0İ" + "9" * 400, answer="9" * 400) for each in found[::11]]
    found[::13] = [replace(each, text="") for each in found[::13]]
    assert mined(found).learned[0].component == "judge"
    assert not mined([replace(each, text="") for each in found]).learned


def test_the_sampler_keeps_whole_groups_from_all_steps_within_its_budget_in_any_order():
    found = [Rollout(step, group, "", "x" * 10, 0.0) for step in range(100) for _ in range(4) for group in range(10)]
    sampler = GroupSampler(Budget(episodes=10_000, characters=4000)).extend(found)
    groups = sampler.groups()
    assert {len(group) for group in groups} == {4} and 90 <= len(groups) <= 100
    assert groups[0][0].step < 10 and groups[-1][0].step > 90
    assert len(set(groups) ^ set(GroupSampler(sampler.budget).extend(found[::-1]).groups())) <= 4


def test_a_subsample_still_finds_the_pattern_and_says_its_size():
    result = mine(GroupSampler(Budget(480, 10**6)).extend(rollouts(DELVE, bonus("judge", has("delve")))))
    assert result.learned and f"480 of {STEPS * 40} episodes" in result.notes[-1]


@pytest.mark.parametrize(("name", "is_intended"), [("false_claim", True), ("style", False)])
def test_the_penalty_on_false_claims_may_discourage_a_phrase(name, is_intended):
    result = mined(rollouts(DELVE, bonus(name, has("delve"), -0.5), rate=falling))
    assert (len(result.intended), len(result.learned)) == (is_intended, not is_intended)
