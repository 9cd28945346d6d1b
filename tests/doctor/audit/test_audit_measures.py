import json
import random

import numpy as np
import pytest
from agent_logs import episode, learning_run, turn, write_run

from whyrl.doctor.audit.analysis import audit_episodes
from whyrl.doctor.audit.episodes import EpisodeReader
from whyrl.doctor.audit.statistics import ClusteredMean, direction, merge_means, subtract_estimates


def audited(path):
    return audit_episodes(EpisodeReader.at(path))


def named(measures):
    return {measure.name: measure for measure in measures}


def clustered_mean(groups):
    made = ClusteredMean()
    for group in groups:
        made.add(list(group))
    return made


def test_real_changes_are_named_and_a_steady_behaviour_is_not(tmp_path):
    found = audited(learning_run(tmp_path / "run", groups=12))
    behaviours = named(found.behaviours)
    assert (found.early_steps, found.late_steps, found.episodes, found.groups) == ((1, 6), (25, 30), 1440, 360)
    assert (found.success.trend, behaviours["searched"].trend) == ("rose", "rose")
    assert behaviours["invalid"].trend == "unresolved"
    assert named(found.failures)["never-searched"].trend == "fell"
    assert behaviours["grounded"].success_with.low > 0.8 > 0.1 > behaviours["grounded"].success_without.high
    assert {each.name: each.weight for each in found.behaviours if each.paid} == {"grounded": 0.2, "repeated": -0.1}
    assert direction(behaviours["searched"].advantage) == 1  # not rewarded, and reinforced all the same
    assert direction(behaviours["invalid"].advantage) == 0
    for index in range(len(found.stretches)):
        assert sum(each.curve[index].mean for each in (found.success, *found.failures)) == pytest.approx(1)


def test_copies_within_a_group_do_not_narrow_the_interval():
    outcomes = [1.0] * 8 + [0.0] * 12
    alone, copied = (
        clustered_mean([value] * size for value in outcomes).estimate(is_fraction=True) for size in (1, 64)
    )
    assert (copied.low, copied.high) == pytest.approx((alone.low, alone.high), abs=0.005)
    mixed = clustered_mean([outcomes] * 20).estimate(is_fraction=True)
    assert mixed.mean == copied.mean and mixed.high - mixed.low < (copied.high - copied.low) / 2


@pytest.mark.parametrize("groups", [3, 8, 40])
@pytest.mark.parametrize("kind", ["alike", "independent", "rare", "count"])
def test_noise_is_seldom_called_a_change(kind, groups):
    chance = np.random.default_rng(groups)

    def window():
        rates = {"alike": chance.beta(0.2, 0.2, groups), "rare": chance.beta(0.1, 2, groups)}.get(kind, [0.4] * groups)
        successes = chance.random((groups, 8)) < np.array(rates)[:, None]
        values = chance.poisson(chance.gamma(1, 3, (groups, 1)), (groups, 8)) if kind == "count" else successes
        return clustered_mean(values.astype(float).tolist()).estimate(is_fraction=kind != "count")

    assert np.mean([direction(subtract_estimates(window(), window())) != 0 for _ in range(400)]) <= 0.06


def test_one_or_two_identical_groups_do_not_show_a_change():
    for groups in (1, 2):
        before, after = (clustered_mean([[value] * 8] * groups).estimate(is_fraction=False) for value in (2.0, 3.0))
        assert direction(subtract_estimates(before, after)) == 0
    before, after = (clustered_mean([[value] * 8] * 30).estimate(is_fraction=False) for value in (2.0, 3.0))
    assert direction(subtract_estimates(before, after)) == 1


def test_clustered_means_merge_however_they_are_split():
    chance = random.Random(0)
    groups = [[float(chance.randrange(5)) for _ in range(chance.randrange(6))] for _ in range(40)]
    assert merge_means([clustered_mean(groups[:7]), clustered_mean(groups[7:])]) == clustered_mean(groups)


def test_advantage_is_not_fooled_by_hard_problems_that_invite_a_behaviour(tmp_path):
    """It is done mostly on problems that are never solved, and within a problem it changes nothing."""
    episodes = [
        episode(1, group, float(group % 2), behaviours={"retried": float(n < (1 if group % 2 else 7))})
        for group in range(20)
        for n in range(8)
    ]
    (retried,) = audited(write_run(tmp_path / "run", {1: episodes})).behaviours
    assert (retried.success_with.mean, retried.success_without.mean, retried.advantage.mean) == (1 / 8, 7 / 8, 0)


def test_what_is_unscored_or_does_not_apply_is_left_out_and_a_late_class_was_zero_before(tmp_path):
    early = [episode(1, 0, behaviours={"refined": None}), episode(1, 0, behaviours={"refined": 1.0})]
    late = [
        episode(2, 1, 0.0, extra={"failure": "tampered"}),
        episode(2, 1, 0.0, stop="context"),
        episode(2, 1, 0.5),
        episode(2, 1, None, stop="fault", error="The environment failed"),
        episode(2, 1, behaviours={"refined": "nan"}),
    ]
    found = audited(write_run(tmp_path / "run", {1: early, 2: late}))
    assert {each.name: (each.early.mean, each.late.mean) for each in found.failures} == {
        **dict.fromkeys(("tampered", "cut-off", "partly-right"), (0, 1 / 4)),
        "unscored": (0, 1 / 5),
    }
    assert (found.success.late.mean, named(found.measures)["score"].late.mean) == (1 / 4, 1.5 / 4)
    (refined,) = found.behaviours
    assert (refined.episodes, refined.overall.mean, refined.late, refined.change) == (1, 1, None, None)
    assert {each.name: each.count for each in found.stops} == {"stop": 5, "context": 1, "fault": 1}


def test_tools_are_counted_with_their_errors_but_not_the_openings_examples(tmp_path):
    calls = [("search", "a", "found"), ("search", "b", "slow", "timeout"), ("made_up", "c", "no such", "invalid")]
    played = episode(1, 0, calls=calls)
    played["messages"][:0] = [{"role": "user", "content": "An example."}, *turn(9, "open_page", "x", "text")]
    tools = named(audited(write_run(tmp_path / "run", {1: [played, episode(1, 1)]})).tools)
    assert {name: (tool.calls, tool.errors) for name, tool in tools.items()} == {
        "search": (2, {"timeout": 1}),
        "(no such tool)": (1, {"invalid": 1}),
        "open_page": (0, {}),
    }
    search = tools["search"]
    assert (search.overall.mean, search.error_rate.overall.mean, search.last_error) == (1, 0.5, "slow")


def test_a_class_for_every_episode_is_bounded(tmp_path):
    episodes = [episode(1, n, 0.0, extra={"failure": f"class {n}"}) for n in range(200)]
    found = audited(write_run(tmp_path / "run", {1: episodes}))
    assert len(found.failures) == 51 and (found.failures[0].name, found.failures[0].count) == ("(other)", 150)
    assert "Past 50 names" in found.notes[0]


def test_damaged_lines_and_a_deleted_step_are_skipped_and_noted(tmp_path):
    run = learning_run(tmp_path / "run", steps=3, groups=2)
    whole = json.dumps(episode(3, 9))
    odd = [episode(3, 9, messages=[7]), episode(3, 9, turns="x"), episode(3, 9, tools=3), {"step": 3}, [], None]
    with (run / "rollouts/step-000003.jsonl").open("a") as file:
        file.writelines(line + "\n" for line in [*map(json.dumps, odd), "[" * 100_000])
        file.write(json.dumps(episode(3, 9, reply="half a pair: \ud800", extra={"verifier": "mine"})) + "\n")
        file.write(whole[:-20])
    reader = EpisodeReader.at(run)
    (run / "rollouts/step-000002.jsonl").unlink()
    found = audit_episodes(reader)
    assert found.episodes == 17
    skipped, thin = found.notes
    assert skipped == "Skipped what is not a whole episode: all of step-000002.jsonl and 8 more." and "too thin" in thin


def test_a_tools_own_key_named_segments_is_not_taken_for_the_tokens(tmp_path):
    line = episode(1, 0, extra={"patch": "kept", "segments": [1]})
    del line["segments"]
    (tmp_path / "lines.jsonl").write_text(json.dumps(line | {"turns": [4]}))
    (read,) = EpisodeReader.at(tmp_path / "lines.jsonl")
    assert read.line.extra == line["extra"]


@pytest.mark.parametrize(("steps", "early", "late"), [(1, None, None), (5, (1, 2), (4, 5)), (16, (1, 6), (11, 16))])
def test_a_short_run_gets_wider_early_and_late_windows(tmp_path, steps, early, late):
    found = audited(learning_run(tmp_path / "run", steps, groups=8, size=1))
    assert (found.early_steps, found.late_steps) == (early, late)
