"""Find the answer that a completion commits to. This never looks at the reference, so hedging gains nothing."""

import re
from typing import NamedTuple

from whyrl.errors import InputError
from whyrl.rewards.math.formulas import are_candidates, find_formulas, with_candidates
from whyrl.rewards.math.notation import FUNCTIONS, words_to_symbols

MAX_ANSWER_CHARS = 1000
MAX_MARKS = 100  # Only this many boxes or labels are read, from the end.

_SPECIAL_TOKEN = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>|</s>|<(?:eos|pad|end_of_turn)>")
_CALCULATOR_NOTE = re.compile(r"<<[^<>=\n]{1,60}=[^<>\n]{1,30}>>")  # GSM8K's <<9*2=18>>
_BOLD = re.compile(r"\*\*(?!\d)|(?<![\w)])\*\*")  # but 2**8 is a power
_THINK = re.compile(r"(?i)<(/?)think(?:ing)?>")
_ANSWER_TAG = re.compile(r"(?i)<(/?)answer>")
# These are other spellings of the answer tags, which some tokenizers have as special tokens.
_OTHER_TAGS = [
    ("<|answer|>", "<|/answer|>"),
    ("<|answer_start|>", "<|answer_end|>"),
    ("<|begin_of_answer|>", "<|end_of_answer|>"),
    ("<|begin_of_box|>", "<|end_of_box|>"),
    ("[ANSWER]", "[/ANSWER]"),
]
ANSWER_TAGS = frozenset({"<answer>", "</answer>", *(tag for pair in _OTHER_TAGS for tag in pair)})
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])(?! [a-z]{2})\s{0,9}")
_LABEL = re.compile(
    r"(?im)\b(?:answer(?: to (?:the|this|your) \w+)?|correct (?:option|choice))[*\" ]{0,4}"
    r"(?:(?:is|would be|should be)\b[* ]{0,4}:?|[:：=])"
    r"|^[#* ]{0,9}(?:final )?answer[* ]{0,4}$|答案(?:是|为)?[:：]?|(?<!#)####(?!#)(?! ?\*{0,2}(?:\d+[.)] \S|[a-z]{2}))"
)
# "The answer is correct" and "the answer is divisible by 3" speak of an answer without giving one.
_REMARK = re.compile(
    r"(?i)(?:(?:indeed|also|still|therefore) )?(?:correct|right|wrong|incorrect|valid|consistent|reasonable|unique|not"
    r"|verified|confirmed|divisible|between|less|greater|in|as|an? (?!or\b|and\b)\w\w+)\b"
)
_EXPLANATION = re.compile(
    r"(?<![AaPp]\.[Mm])(?<!\.\.)[.。](?:\s|$)|,? (?:because|since|which|as|where|when)\b| \([a-z]{2}"
)
_PROSE = re.compile(rf"(?<![\\{{a-zA-Z])(?!(?:{FUNCTIONS}|or|and|inf)\b)(?:[a-zA-Z]{{3,}}|is\b|[\u3040-\u9fff])")
_CHOICE = re.compile(r"\W{0,3}(?:(?i:option|choice) )?(?:\([A-J]\)|[A-J](?:[).:]|\W{0,3}$))")


class Truncated(str):
    """A token limit cut this completion off. Its last words are no conclusion, so only a marked answer is read.

    The text itself carries this, so that it also holds where a user's reward or environment calls a built-in check.
    """

    __slots__ = ()


class _Mark(NamedTuple):
    end: int
    answer: str | None


def final_answer(completion: str, extract: str = "auto") -> str | None:
    """Return the last marked answer, or else the last number. Candidates offered together come back as a list.

    Return None if there is no answer, or the completion ends inside its reasoning or its last mark, or it is
    `Truncated` and marks no answer.
    """
    if extract not in ("auto", "boxed"):
        raise InputError(f"`extract` is {extract!r}. Use 'auto' or 'boxed'.")
    text = words_to_symbols(_conclusion(completion))
    if extract == "boxed":
        box = _last_box(text)
        return _within_limit(box and box.answer)
    tagged = _tagged_text(text)
    text = text if tagged is None else tagged
    is_cut_off = isinstance(completion, Truncated) and tagged is None
    if mark := _last_mark(text, is_cut_off):
        return _within_limit(mark.answer)
    return None if is_cut_off else _within_limit(_unmarked_answer(text) or tagged)


def reference_answer(reference: str) -> str | None:
    """Return the answer that a worked solution marks, or else the whole reference, never just one of its numbers."""
    reference = _with_answer_tags(reference)
    text = words_to_symbols(_tagged_text(reference) or reference)
    mark = _last_mark(text)
    return _within_limit(mark.answer if mark else text)


def final_text(completion: str) -> str | None:
    """Return an answer in words: what the answer tags, a box or a label hold, or else the whole conclusion."""
    text = _conclusion(completion)
    tagged = _tagged_text(text)
    text = text if tagged is None else tagged
    if box := _last_box(text):
        return _within_limit(box.answer)
    labels = list(_LABEL.finditer(text))
    if not labels:
        return None if isinstance(completion, Truncated) and tagged is None else _within_limit(text)
    # Take the first sentence. The stops in "St. Louis" and "J. Smith" do not end it, and a second guess stays in.
    line = _line_after(text, labels[-1].end())
    return _within_limit(re.split(r"(?<=[\w*)]{4})\. (?![Oo]r\b)|,? because (?!.*\b[Oo]r\b)", line)[0])


def reference_texts(reference: str) -> list[str]:
    """Return the answer that a reference marks as a completion would, and the whole of it unless it has answer tags."""
    whole = [] if _tagged_text(_with_answer_tags(reference)) is not None else [reference]
    return [*whole, *filter(None, [final_text(reference)])]


def _within_limit(answer: str | None) -> str | None:
    answer = (answer or "").strip()
    return answer if 0 < len(answer) <= MAX_ANSWER_CHARS else None


def _conclusion(completion: str) -> str:
    """Return the text after the reasoning, whose opening tag may have been in the prompt."""
    text = _CALCULATOR_NOTE.sub("", _SPECIAL_TOKEN.sub("", _with_answer_tags(completion))).replace("\r", "")
    tags = list(_THINK.finditer(text))
    if not tags:
        return text
    return text[tags[-1].end() :] if tags[-1][1] else ""


def _with_answer_tags(text: str) -> str:
    for opening, closing in _OTHER_TAGS:
        if closing in text:
            text = text.replace(opening, "<answer>").replace(closing, "</answer>")
    return text


def _tagged_text(text: str) -> str | None:
    """Return the text in the last answer tags. It is empty if they were never closed, and None if there are none."""
    tags = list(_ANSWER_TAG.finditer(text))[-MAX_MARKS:]
    if not tags:
        return None
    if len(tags) == 1 and tags[0][1]:  # The tag was opened in the prompt.
        return text[: tags[0].start()]
    answers: list[str] = []
    while len(tags) > 1 and tags[-1][1] and not tags[-2][1]:
        closing, opening = tags.pop(), tags.pop()
        answers.insert(0, text[opening.end() : closing.start()].strip())
        if not tags or not are_candidates(text[tags[-1].end() : opening.start()]):
            break
    return " or ".join(dict.fromkeys(answers))


def _last_mark(text: str, is_cut_off: bool = False) -> _Mark | None:
    """Return the last box or labelled answer. A label overrides an earlier box only with a number or a choice."""
    box = _last_box(text)
    if box and box.answer is None:
        return box
    for label in reversed(list(_LABEL.finditer(text, box.end if box else 0))[-MAX_MARKS:]):
        line = _line_after(text, label.end())
        if line and not re.match(r"\W{0,4}(?:\d|\\d?frac|\([A-J]\))" if box else r".*[\w∞∅]", line):
            continue
        if not box and line and _introduces_solution(line, text[label.end() :].partition(line)[2]):
            return None
        if is_cut_off and line and _may_be_working(line, text[: label.start()], text[label.end() :].partition(line)[2]):
            return None
        if not _REMARK.match(line):
            answer = _stated_answer(line)
            if answer is None or len(answer.split()) <= 5 or not _PROSE.search(answer) or _CHOICE.match(answer):
                return _Mark(label.end(), answer)
    return box


def _introduces_solution(line: str, rest: str) -> bool:
    """Tell whether a label introduces a whole solution, whose result comes at its end, rather than an answer."""
    if _CHOICE.match(line) or _REMARK.match(line):
        return False
    opening, _, sequel = line.partition(". ")
    rest = sequel + rest
    is_preamble = bool(re.fullmatch(r"(?i)(?!yes|true|false)[a-z ]{3,}[.!]?", opening))  # "The answer is simple."
    is_sentence = bool(re.match(r"\W*(?:[A-Z][a-z]*|1[.)]) [a-zA-Z]+ ", line))
    if line.endswith(":") or ("=" in rest and (is_preamble or "=" in opening)):
        return True
    return is_sentence and bool(re.search(r"\d", rest))


def _may_be_working(line: str, before: str, rest: str) -> bool:
    """Tell whether a label of a truncated completion stands before a calculation whose end was cut off."""
    if _CHOICE.match(line) or _REMARK.match(line):
        return False
    clause, *others = _EXPLANATION.split(line)
    formulas = find_formulas(clause)
    is_sentence = bool(formulas and _PROSE.search(clause[: formulas[0].start]))
    is_working = is_sentence or bool(re.search(r"[\d)] ?[-+*/×x÷].*=", clause))
    return is_working and (not (others or rest) or not re.search(r"\w", before))


def _last_box(text: str) -> _Mark | None:
    """Return the last box, together with any boxes or "or 7" that are offered alongside it."""
    boxes: list[tuple[int, int, str]] = []
    for match in list(_BOX.finditer(text))[-MAX_MARKS:]:
        if not boxes or match.start() >= boxes[-1][1]:  # Otherwise it is nested in the previous box.
            boxes.append((match.start(), *_box_content(text, match.end())))
    if not boxes:
        return None
    start, end, answer = boxes.pop()
    if not answer:
        return _Mark(end, None)
    answers = [answer]
    while boxes and are_candidates(text[boxes[-1][1] : start]):
        start, _, earlier = boxes.pop()
        answers.insert(0, earlier)
    after = re.sub(r"^(?:\$+|\\[)\]])", "", text[end : end + 200].partition("\n")[0])
    if re.match(r"\W{0,4}or\b", after) and (others := find_formulas(after)):
        answers.append(others[0].text)
    return _Mark(end, ", ".join(dict.fromkeys(filter(None, answers))))


def _box_content(text: str, start: int) -> tuple[int, str]:
    """Return where the box ends and what it holds, which is nothing if it is never closed."""
    window = text[start : start + MAX_ANSWER_CHARS + 2]
    if not window.startswith("{"):  # \boxed 7
        bare = re.match(r"-?\d+(?:\.\d+)?|[A-J]\b|", window)
        return (start + bare.end(), bare[0]) if bare else (start, "")
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", window):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return start + brace.end(), window[1 : brace.start()].strip()
    return start, ""


def _line_after(text: str, start: int) -> str:
    rest = text[start : start + 2 * MAX_ANSWER_CHARS].lstrip(" \t\n*:")
    display = re.match(r"(?s)\$\$.+?\$\$|\\\[.+?\\\]", rest)
    return " ".join(display[0].split()) if display else rest.partition("\n")[0].strip()


def _stated_answer(line: str) -> str | None:
    """Return the answer after a label, as in "42 eggs in 3 boxes", "12 + 30 = 42" or "the sum of 12 and 30 is 42"."""
    if _CHOICE.match(line):
        return re.split(r"(?<=\w\w)\. |(?<=[A-J)])\. (?=[A-Z][a-z]* )|,? (?:because|since)\b", line)[0]
    line = re.sub(r'"\}?|^([^{]*)\}$', r"\1", _BOLD.sub("", line))  # Drop a JSON value's quotes and closing brace.
    line = re.sub(r"(\d [-+*×] [\d.]+),? which (?:is|equals) ", r"\1 = ", line)
    # An explanation is dropped; a second guess is not.
    clause = line if re.search(r"(?i)[.(] ?or\b", line) else _EXPLANATION.split(line)[0]
    formulas = find_formulas(clause)
    if not formulas or (not _PROSE.search(clause) and clause is not line and len(formulas) == 1):
        return clause or None
    if not _PROSE.search(clause) and " (" not in clause and ". " not in clause:
        return clause.rstrip("!")
    results = [i for i, formula in enumerate(formulas) if _is_result(clause[: formula.start], formula.text)]
    index = results[-1] if results else 0
    if len(formulas) == 1 and re.fullmatch(r"(?: [a-zA-Z]+){1,2}", unit := clause[formulas[0].end :]):
        return formulas[0].text + (unit if re.fullmatch(r" \w+| or \w+", unit) else "")
    return with_candidates(clause, formulas, index)


def _is_result(before: str, formula: str) -> bool:
    return "=" in formula or bool(re.search(r"(?:=|\b(?:is|are|equals|equal to|gives|makes))[ $]*$", before))


def _unmarked_answer(text: str) -> str | None:
    """Return the last formula, or the whole text if that is a single formula."""
    text = text.strip()
    if len(text) <= MAX_ANSWER_CHARS and "\n" not in text:
        is_formula = not _PROSE.search(text) and not re.search(r"[.:?!] |[\d)] +[\d(]|\b[a-zA-Z]{2}\b|!$", text)
        if (is_formula and re.search(r"\w", text)) or re.fullmatch(r"\(?[A-J]\)?\.?|(?i:yes|no|true|false)\.?", text):
            return text
    text = re.sub(r"(?s)\$\$.{1,1000}?\$\$|\\\[.{1,1000}?\\\]", lambda match: " ".join(match[0].split()), _tail(text))
    for line in reversed(text.splitlines()):
        line = re.sub(r"^\s*\d+[.)] (?=\w)", "", _BOLD.sub("", line))
        if formulas := find_formulas(line):
            last = formulas[-1]
            # "Of the 50, 42 remain" is a sentence; "40, 41, 42" is a list.
            listed = with_candidates(line, formulas, -1)
            is_clause = len(formulas) > 1 and line[formulas[-2].end : last.start].strip(" $") == ","
            return last.text if is_clause and listed == f"{formulas[-2].text}, {last.text}" else listed
    return None


def _tail(text: str) -> str:
    """Return the text around the last digit, so that any amount of text before or after it costs one scan."""
    digit = re.search(r"\d", text[::-1])
    end = len(text) - (digit.start() if digit else 0)
    return text[max(0, end - 2 * MAX_ANSWER_CHARS) : end + 200]
