"""How right a short answer is, and whether a text holds it."""

import re
from collections import Counter
from collections.abc import Sequence

from whyrl.rewards.text_answers import normalize_text

ARTICLES = ("a", "an", "the")
LETTER = r"[^\W\u3040-\u9fff]"  # of a script that puts spaces between its words


def token_f1(answer: str, accepted: Sequence[str], committed: bool = False) -> float:
    """SQuAD's F1 of words, against the closest reference.

    Plain F1 pays 2/3 for naming two candidates, where a guess between them earns 1/2. So a `committed` answer must
    have more than half of its words in the reference, which it cannot have for two references that share none.
    """
    said, best = bag_of_words(answer), 0.0
    for reference in map(bag_of_words, accepted):
        shared = (said & reference).total()
        if shared and (not committed or 2 * shared > said.total()):
            best = max(best, 2 * shared / (said.total() + reference.total()))
    return best


def bag_of_words(text: str) -> Counter[str]:
    words = re.findall(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+", normalize_text(text))
    return Counter([word for word in words if word not in ARTICLES] or words)


def mentions(text: str, answers: Sequence[str]) -> bool:
    """As whole words: "Parisian" does not hold "Paris", though "Paris's" does."""
    texts = {normalize_text(each) for each in (text, re.sub(r"['’]s\b", "", text))}
    wanted = "|".join(re.escape(answer) for answer in map(normalize_text, answers) if answer)
    return bool(wanted) and any(re.search(rf"(?<!{LETTER})(?:{wanted})(?!{LETTER})", each) for each in texts)
