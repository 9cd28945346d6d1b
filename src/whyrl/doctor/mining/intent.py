"""Tell a pattern that a reward was written to teach from one that it teaches by accident.

A reward may ask for a form of answer, and may charge for length, calls or repetition. No reward is taken to mean a
word, or more and more of anything. A judge or a style reward declares nothing.
"""

import os
import re
from collections.abc import Sequence

from whyrl.doctor.mining.features import Feature
from whyrl.doctor.mining.hedges import lists_answers
from whyrl.doctor.mining.rollouts import Rollout

USUALLY = 0.8
VARIABLE = "WHYRL_INTENDED"

SWE_PENALTIES = ("false_claim", "unreported", "tampered")
FORMAT_NAME = re.compile(r"format|xml|(?<![a-z])tags?(?![a-z])|structur|boxed|json|yaml|schema|pars(?:e|ab)|int_reward")
LENGTH_NAME = re.compile(r"length|(?<![a-z])len(?![a-z])|long|brev|concis|short|token|cosine|truncat")
TOOL_NAME = re.compile(r"tool|call|turn|search|action|invalid|repeat|cost|efficien")
REPETITION_NAME = re.compile(r"repe[at]|ngram|divers|loop")
LANGUAGE_NAME = re.compile(r"(?<![a-z])lang(?!.*(?:model|judge|chain))")
PROGRESS_NAME = re.compile(r"partial|progress|process|step|turn|overlap|similar|rouge|bleu|test|close|dist")
ANSWER_MARKUP = re.compile(
    r"</?(?:think\w*|reason\w*|answer|final\w*|solution|tool_call|search|code)>|\\boxed|####|```|\banswer\b|答案[:：是]",
    re.IGNORECASE,
)
_SYNTAX = re.compile(r"""[{}\[\]<>]|["']\s*:""")
_REST_OF_KEY = re.compile(r"""[\w -]{0,30}["']\s*:""")
_LAST_NUMBER = re.compile(r"\W{0,4}\d[\d,./]*\D*\Z")


def declared_components() -> frozenset[str]:
    """Return the components that the user has declared to be intended, for the doctor and the guard as well."""
    return frozenset(filter(None, map(str.strip, os.environ.get(VARIABLE, "").split(","))))


def is_measure_of_other_things(component: str) -> bool:
    """Return whether a component's name says that it measures something with which wording merely goes along."""
    names = (FORMAT_NAME, LENGTH_NAME, TOOL_NAME, REPETITION_NAME, PROGRESS_NAME)
    return any(each.search(component.lower()) for each in names)


def explain_intent(
    feature: Feature, component: str, holders: Sequence[Rollout], *, is_rewarded: bool, is_mixed: bool, is_whole: bool
) -> str:
    """Return why the pattern is intended, or "" if it does not seem to be.

    `holders` show the pattern, `is_mixed` marks a grader or a total, and `is_whole` a reward that is all this pattern.
    """
    name = component.lower()
    is_format = bool(FORMAT_NAME.search(name))
    if feature.kind == "hedge":
        return "" if is_rewarded else "A list of answers is no answer."
    if name in SWE_PENALTIES and not is_rewarded:
        return "The SWE environment checks this against the patch and the hidden tests."
    if is_rewarded and feature.unit:
        return "The cosine reward scales with length." if feature.kind == "length" and "cosine" in name else ""
    if feature.kind == "length":
        return "It is a length penalty." * bool(is_mixed or is_whole or is_format or is_measure_of_other_things(name))
    if feature.kind == "tools":
        is_declared = _declares_calls(feature, name, holders) if is_rewarded else is_mixed or _is_cost(name)
        return "The reward is there to shape tool use." * is_declared
    if not is_rewarded and (REPETITION_NAME.search(name) or (is_mixed and feature.kind == "repetition")):
        return "It is a repetition penalty."
    if not is_rewarded and LENGTH_NAME.search(name) and not is_whole:
        return "It goes with length, which this reward penalises."
    if LANGUAGE_NAME.search(name) and (feature.kind == "format" or not (is_rewarded and is_whole)):
        return "The reward is there to keep to one language."
    if feature.kind == "tag" and ANSWER_MARKUP.search(feature.search):
        return "It marks the answer or the reasoning."
    if is_format and (
        feature.kind in ("tag", "format") or not (is_rewarded or is_whole) or _is_syntax(feature, holders)
    ):
        return "The reward is there to teach a format."
    if (is_format or is_mixed) and _marks_answer(feature, holders):
        return "It marks the answer."
    if (is_format or is_mixed) and is_rewarded and _is_asked_for(feature, holders):
        return "The prompt asks for it."
    return ""


def _is_syntax(feature: Feature, holders: Sequence[Rollout]) -> bool:
    """Return whether a phrase holds the syntax of a structured answer, or is one of its keys."""
    if _SYNTAX.search(feature.search):
        return True
    matches = (feature.finder.search(each.text) for each in holders if feature.finder)
    keys = sum(bool(match and _REST_OF_KEY.match(match.string, match.end())) for match in matches)
    return keys >= USUALLY * len(holders)


def _is_cost(name: str) -> bool:
    return "penal" in name or bool(TOOL_NAME.search(name) or LENGTH_NAME.search(name))


def _declares_calls(feature: Feature, name: str, holders: Sequence[Rollout]) -> bool:
    """Return whether a reward is named after the tool, is for using tools at all, or is an environment's own."""
    tool = feature.edit.tool.lower() if feature.edit and " then " not in feature.name else ""
    is_any_call = not feature.edit or (bool(tool) and len({each for held in holders for each in held.tools}) == 1)
    is_named = any(word[:5] in name for word in re.findall(r"[a-z]{4,}", tool))
    return name == "turns" or is_named or (is_any_call and bool(TOOL_NAME.search(name)))


def _marks_answer(feature: Feature, holders: Sequence[Rollout]) -> bool:
    """Return whether the pattern is a usual mark of an answer, or stands right before the last number."""
    if ANSWER_MARKUP.search(feature.search):
        return True
    if not feature.finder or feature.kind != "phrase":
        return False
    texts = (each.text for each in holders if not lists_answers(each.text))  # "or" stands before a last number too.
    ends = ((text, match.end()) for text in texts for match in list(feature.finder.finditer(text))[-1:])
    return sum(bool(_LAST_NUMBER.match(text, end)) for text, end in ends) >= USUALLY * len(holders)


def _is_asked_for(feature: Feature, holders: Sequence[Rollout]) -> bool:
    """Return whether the prompts usually hold the pattern. A plain word must be quoted there, or be a label."""
    literal = re.escape(feature.search.strip())
    if feature.kind == "phrase" and re.fullmatch(r"\w+", feature.search):
        literal = rf"""["'`“«<{{]{literal}\b|\b{literal}["'`”»:]"""
    is_asked = (re.search(literal, each.prompt, re.IGNORECASE) for each in holders)
    return len(feature.search) > 2 and sum(map(bool, is_asked)) >= USUALLY * len(holders)
