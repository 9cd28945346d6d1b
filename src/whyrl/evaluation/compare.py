"""Two arms can be compared only if they answered the same items and were measured in the same way."""

import json
import re
import shlex
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.formatting import abridge, counted
from whyrl.runs.find_scores import Arm, FilesAre, checkpoints_beside, read_arms
from whyrl.runs.gains import compare_arms
from whyrl.runs.measurement import Measurement, changed_keys
from whyrl.runs.scores import ScoreSelection
from whyrl.stats.paired import Comparison

INTERSECT_HINT = "or pass --intersect to compare only what both have"
REWRITTEN_IDS_HINT = (
    "If they are the same items, a spreadsheet may have rewritten the ids (1.10 as 1.1, 3-4 as a date): "
    "import that column as text, or pair by another with --id."
)


def compare_files(
    a: list[Path],
    b: list[Path],
    selection: ScoreSelection,
    files_are: FilesAre,
    notes: list[str],
    intersect: bool,
    allow: Collection[str],
    picked_from: int | None,
    candidates: int,
) -> tuple[Comparison, dict[str, Comparison]]:
    """Compare B, which is one of several `candidates`, with A. `picked_from` counts the checkpoints behind B."""
    paired = pair_arms(*read_arms(a, b, selection, files_are, notes), notes, intersect=intersect, allow=allow)
    checkpoints = checkpoints_beside(b)
    if picked_from is None and checkpoints > 1:
        notes.append(f"Corrected for picking B from {checkpoints} checkpoints; --comparisons changes that.")
    overall, sets = compare_arms(*paired, (picked_from or checkpoints) * candidates)
    if single_seed := [label for label, seeds in zip("AB", overall.seeds, strict=True) if seeds == 1]:
        notes.append(f"One seed in {' and '.join(single_seed)}: another training run may score differently.")
    return overall, sets


def pair_arms(a: Arm, b: Arm, notes: list[str], *, intersect: bool, allow: Collection[str]) -> tuple[Arm, Arm]:
    """Return both arms' scores on the same sets and items. What is left out or allowed to differ goes in `notes`."""
    paired_a, paired_b = {}, {}
    for name in _shared_sets(a, b, intersect, notes):
        first, *others = measurements = _normalize_ids([*a[name], *b[name]], notes)
        for other in others:
            # Part of a set has a different hash from the whole; its prompts are still checked one by one.
            _check_same_method(first, other, {*allow, "data_hash"} if intersect else set(allow), notes)
        items = _shared_items(measurements, intersect, notes)
        _check_scale(measurements, notes)
        # Ids that share a problem count as one item. Use the grouping with the fewest problems, for every seed.
        problems = min((seed.problems for seed in measurements), key=lambda ids: (not ids, len(set(ids.values()))))
        seeds = [replace(seed.only(items), problems=problems) for seed in measurements]
        _note_samples(name, seeds, notes)
        paired_a[name], paired_b[name] = seeds[: len(a[name])], seeds[len(a[name]) :]
    return paired_a, paired_b


def _shared_sets(a: Arm, b: Arm, intersect: bool, notes: list[str]) -> list[str]:
    shared = [name for name in a if name in b]
    for label, arm, other in (("A", a, b), ("B", b, a)):
        if missing := other.keys() - arm.keys():
            if not (intersect and shared):
                raise InputError(
                    f"Arm {label} lacks the sets {_preview(missing)}. Evaluate them too, {INTERSECT_HINT}."
                )
            notes.append(f"Left out the sets {_preview(missing)}, which arm {label} lacks.")
        if len({len(arm[name]) for name in shared}) > 1:
            counts = ", ".join(f"{len(arm[name])} of {name}" for name in shared)
            raise InputError(f"Arm {label} has unequal numbers of seeds: {counts}. Evaluate each seed on every set.")
    return shared


def _normalize_ids(measurements: list[Measurement], notes: list[str]) -> list[Measurement]:
    """Match ids loosely, since a spreadsheet saves 007 as 7, but only if that pairs more and merges none in a file."""
    loose = [
        replace(m, samples=_by_loose_id(m.samples), content=_by_loose_id(m.content), problems=_by_loose_id(m.problems))
        for m in measurements
    ]
    merges = any(len(new.samples) < len(old.samples) for new, old in zip(loose, measurements, strict=True))
    if merges or len(_common_items(loose)) == len(_common_items(measurements)):
        return measurements
    notes.append("Paired ids that differ only in leading zeros or letter case.")
    return loose


def _by_loose_id(items: dict[str, Any]) -> dict[str, Any]:
    return {re.sub(r"\A0+(?=\d+\Z)", "", item.casefold()): value for item, value in items.items()}


def _common_items(measurements: list[Measurement]) -> set[str]:
    return set.intersection(*(set(measurement.samples) for measurement in measurements))


def _check_same_method(first: Measurement, other: Measurement, allowed: set[str], notes: list[str]) -> None:
    """Refuse two measurements whose settings or prompts differ in anything that is not `allowed`."""
    differences = _find_differences(first, other)
    if refused := [key for key in differences if key not in allowed]:
        found = "; ".join(f"{key} {differences[key]}" for key in refused)
        raise InputError(
            f"{first.source} and {other.source} were measured differently: {found}. Evaluate both in the same way. "
            f"If that is what you are testing, pass {' '.join(f'--allow {shlex.quote(key)}' for key in refused)}"
            + ("; for part of a set, --intersect." if "data_hash" in refused else ".")
        )
    notes.extend(f"Measured differently: {key} {difference}." for key, difference in differences.items())
    if not (first.method and other.method):
        notes.append("Not every file records how it was measured, so equal settings are assumed.")


def _find_differences(first: Measurement, other: Measurement) -> dict[str, str]:
    differences = {
        key: f"is {_format_value(first.method.get(key))} against {_format_value(other.method.get(key))}"
        for key in sorted(changed_keys(first.method, other.method))
        if first.tool == other.tool != "" or (key in first.method and key in other.method)
    }
    for item, content in first.content.items():
        for key, text in content.items():
            if key not in differences and (theirs := other.content.get(item, {}).get(key, text)) != text:
                differences[key] = f"differs for the item `{item[:60]}`: {_quote_difference(text, theirs)}"
    return differences


def _quote_difference(one: str, other: str) -> str:
    """Quote two texts from just before their first difference."""
    common_prefix = next((index for index, (x, y) in enumerate(zip(one, other, strict=False)) if x != y), None)
    start = max(0, (min(len(one), len(other)) if common_prefix is None else common_prefix) - 20)
    return " against ".join(_format_value("..." * bool(start) + text[start:]) for text in (one, other))


def _shared_items(measurements: list[Measurement], intersect: bool, notes: list[str]) -> set[str]:
    shared, everything = _common_items(measurements), {item for each in measurements for item in each.samples}
    if shared == everything:
        return shared
    gaps = "; ".join(
        f"{measurement.source} lacks {len(missing)} of {len(everything)} items ({_preview(missing)})"
        for measurement in measurements
        if (missing := everything - measurement.samples.keys())
    )
    if not shared:
        raise InputError(f"No item is in every file: {gaps}. Score the same items. {REWRITTEN_IDS_HINT}")
    if not intersect:
        none_is_complete = all(len(each.samples) < len(everything) for each in measurements)
        raise InputError(
            f"The arms hold different items: {gaps}. Score those too, {INTERSECT_HINT}."
            + f" {REWRITTEN_IDS_HINT}" * none_is_complete
        )
    notes.append(f"Compared only the {counted(len(shared), 'item')} in every file: {gaps}.")
    return shared


def _check_scale(measurements: list[Measurement], notes: list[str]) -> None:
    """Refuse to compare fractions with what look like percentages."""
    maxima = {m.source: max(score or 0 for samples in m.scores.values() for score in samples) for m in measurements}
    fractions = [source for source, maximum in maxima.items() if 0 < maximum <= 1]
    highest = max(maxima, key=maxima.__getitem__)
    if fractions and maxima[highest] > 10 and any(m.tool != "whyrl" for m in measurements):
        raise InputError(
            f"Scores reach {maxima[highest]:g} in {highest}, but not over 1 in {fractions[0]}. "
            "Put both on one scale; percentages need a % in the cells or the header."
        )
    if maxima[highest] > 1:
        notes.append(f"Scores reach {maxima[highest]:g}, so figures are in the files' own unit.")


def _note_samples(name: str, measurements: list[Measurement], notes: list[str]) -> None:
    notes.extend(
        f"{m.source}: {m.unscored:,} unscored samples count as the lowest score, and the interval allows for them."
        for m in measurements
        if m.unscored
    )
    if (items := len(measurements[0].by_item)) < (ids := len(measurements[0].samples)):
        notes.append(f"The {ids:,} ids of {name} hold {items:,} different problems, and each problem is one item.")


def _preview(names: Collection[str]) -> str:
    return ", ".join(f"`{name[:60]}`" for name in sorted(names)[:3]) + (", ..." if len(names) > 3 else "")


def _format_value(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False, default=str)
    return abridge(text, 100)
