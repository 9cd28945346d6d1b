"""The text grader checks short answers in words by exact match."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

from whyrl.rewards.math.extract import Truncated, final_text, reference_texts
from whyrl.rewards.math.notation import read_choice
from whyrl.rewards.references import accepted_answers

# Punctuation separates words, except where it is part of a name or a number: C++, C#, -5, 3.14, 1/2.
_WORD = re.compile(r"(?:(?<![\w-])-(?=\d))?(?:\d+(?:[./:]\d+)+|[^\s!-/:-@\[-`{-~])+[+#]*")
# Leading zeros make a code, such as 007, and no number.
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]+)?|\.[0-9]+)")
_ARTICLES = ("a", "an", "the")


def check_text(completion: str, gold: Any, *, truncated: bool = False) -> bool | None:
    """Tell whether the final answer is `gold`, or in a list of them, up to case, accents, punctuation and an article.

    Numbers are compared by value. If the completion is `truncated`, only a marked answer is read. None means unscored:
    the reference is empty.
    """
    accepted = {_key(text) for reference in accepted_answers(gold) for text in reference_texts(reference)} - {""}
    if not accepted:
        return None
    answer = final_text(Truncated(completion) if truncated else completion)
    if answer is None:
        return False
    choice = read_choice(answer) if re.match(r"\(?[A-J][).:]", answer) else None  # "B) Nairobi" is the choice B
    return _key(answer) in accepted or (choice is not None and choice.lower() in accepted)


def _key(text: str) -> str | Decimal:
    """Return what is compared: the value of a lone number, and normalised words otherwise."""
    bare = text.strip("*$ ").removesuffix(".").replace("−", "-")
    words = bare if _NUMBER.fullmatch(bare) else normalize_text(text)
    if _NUMBER.fullmatch(words):
        return Decimal(words)
    return re.sub(r"(?<![\w.:/])(\d+)(?:\.0+|(\.\d*[1-9])0+)(?![\d.:/])", r"\1\2", words)  # 2.50 kg is 2.5 kg


def normalize_text(text: str) -> str:
    text = re.sub(r"\\(?:text\w*|math\w+|mbox)\b|['’]", "", text).replace("−", "-").replace("&", " and ")
    # Only Latin accents go: in other scripts a mark makes another word.
    text = re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFKD", text.casefold()))
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\b[a-z])\.(?=[a-z]\b)", "", text)  # 1,000 and U.S.A.
    spaced = "".join(" " if not c.isascii() and unicodedata.category(c)[0] in "PC" else c for c in text)
    words = _WORD.findall(spaced)
    # Only a leading article, and only before a word: "A", "vitamin A" and the choices "A, C" keep theirs.
    if len(words) > 1 and words[0] in _ARTICLES and len(words[1]) > 1 and words[1] not in ("or", "and"):
        words = words[1:]
    return " ".join(words) or "".join(text.split())
