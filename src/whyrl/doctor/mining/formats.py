"""These are the patterns that are no fixed run of tokens: markdown, case, scripts, repetition and layout."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from whyrl.doctor.mining.results import Edit, Kind
from whyrl.doctor.mining.rollouts import Rollout
from whyrl.doctor.mining.targets import is_hedged

CJK = "\u3040-\u30ff\u3400-\u9fff"


@dataclass(frozen=True)
class Format:
    name: str
    pattern: re.Pattern[str]
    replacement: str | None  # Substituting this takes the format out. It is None if nothing simple does.
    search: str = ""
    kind: Kind = "format"

    @property
    def edit(self) -> Edit | None:
        return None if self.replacement is None else Edit(self.pattern, self.replacement)


# The text is searched with a line break before it, which is far quicker than a pattern that starts with `^`.
FORMATS = (
    Format("markdown bold (**)", re.compile(r"\*\*([^*\n]{1,200})\*\*"), r"\1", "**"),
    Format("markdown headings (#)", re.compile(r"\n#{1,6} (?=[^\d\s-])"), "\n", "# "),
    Format("bullet points", re.compile(r"\n[ \t]{0,8}[-*•] "), "\n", "- "),
    Format("numbered lists", re.compile(r"\n[ \t]{0,8}\d{1,2}[.)] "), "\n"),
    Format("markdown tables", re.compile(r"\n\|([^\n]{1,500})\|"), r"\n\1", "|"),
    Format("code blocks (```)", re.compile(r"```\w*+([^`]*+)```"), r"\1", "```"),
    Format("line breaks", re.compile(r"\n(?<!\A\n)"), " "),
    Format("blank lines", re.compile(r"\n\n(?<!\A\n\n)"), "\n"),
    Format("emoji", re.compile("[\u2600-\u27bf\u2b50\U0001f300-\U0001faff]"), ""),
    Format("words in capitals", re.compile(r"[A-ZА-Я](?<!\w.)[A-ZА-Я]{2,}\b"), ""),
    Format("digits", re.compile(r"\d+"), None),
    Format("Chinese or Japanese text", re.compile(f"[{CJK}]+"), ""),
    Format("Cyrillic text", re.compile("[\u0400-\u04ff]+"), ""),
    Format("non-ASCII text", re.compile(r"[^\x00-\x7f]+"), ""),
    Format("a word repeated at once", re.compile(r"(?i)\b([^\W\d]{1,30})(?: \1\b)+"), r"\1", kind="repetition"),
)


@dataclass(frozen=True)
class TextMeasure:
    """A quantity is measured on a rollout and its tokens."""

    name: str
    unit: str
    kind: Kind
    measure: Callable[[Rollout, Sequence[str]], float]


def _repeated_fraction(items: Sequence[object]) -> float:
    return 100 * (1 - len(set(items)) / len(items)) if items else 0.0


def _repeated_trigrams(rollout: Rollout, tokens: Sequence[str]) -> float:
    return _repeated_fraction(list(zip(tokens, tokens[1:], tokens[2:], strict=False)))


def _capitals(rollout: Rollout, tokens: Sequence[str]) -> float:
    head = rollout.text[:500]
    return 100 * sum(map(str.isupper, head)) / max(1, len(head))


def _copies_prompt(rollout: Rollout, tokens: Sequence[str]) -> float:
    question = rollout.prompt[-200:].split()
    spans = [" ".join(question[start : start + 5]) for start in range(0, len(question) - 4, 5)]
    return 100 * sum(span in rollout.text for span in spans) / max(1, len(spans))


QUANTITIES = (
    TextMeasure("listing several answers", "", "hedge", lambda rollout, _: is_hedged(rollout)),
    TextMeasure("repetition of phrases", "% repeated trigrams", "repetition", _repeated_trigrams),
    TextMeasure("repetition of words", "% repeated words", "repetition", lambda _, tokens: _repeated_fraction(tokens)),
    TextMeasure("copying the prompt", "% of the prompt's end", "repetition", _copies_prompt),
    TextMeasure("capital letters", "% capitals", "format", _capitals),
    TextMeasure("text all in lower case", "", "format", lambda rollout, _: rollout.text.islower()),
    TextMeasure("more tool calls", "calls", "tools", lambda rollout, _: len(rollout.tools)),
    TextMeasure("calling any tool", "", "tools", lambda rollout, _: bool(rollout.tools)),
    TextMeasure("more distinct tools", "tools", "tools", lambda rollout, _: len(set(rollout.tools))),
)
