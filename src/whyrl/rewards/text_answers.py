"""Exact match for short answers in words."""

import re
import unicodedata
from typing import Any

from whyrl.rewards.extract import final_text
from whyrl.rewards.notation import read_choice
from whyrl.rewards.references import accepted_answers

# Punctuation separates words, except where it is part of a name or a number: C++, C#, -5, 3.14, 1/2.
_WORD = re.compile(r"(?:(?<![\w-])-(?=\d))?(?:\d+(?:[./:]\d+)+|[^\s!-/:-@\[-`{-~])+[+#]*")
_ARTICLES = ("a", "an", "the")


def check_text(completion: str, gold: Any) -> bool | None:
    """Whether the final answer is `gold`, or one of a list of them, up to case, accents, punctuation and an article.

    None means unscored: the reference is empty.
    """
    accepted = {normalize_text(reference) for reference in accepted_answers(gold)} - {""}
    if not accepted:
        return None
    answer = final_text(completion)
    if answer is None:
        return False
    choice = read_choice(answer) if re.match(r"\(?[A-J][).:]", answer) else None  # "B) Nairobi" is the choice B
    return normalize_text(answer) in accepted or (choice is not None and choice.lower() in accepted)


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
