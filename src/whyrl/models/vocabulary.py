"""Whether two models mean the same by their token ids."""

from typing import Any


def vocabulary_difference(first: Any, second: Any, *, may_grow: bool = False) -> str:
    """Of two tokenizers, in words; empty if there is none. With `may_grow`, the second may have further tokens."""
    ours, theirs = ({id: word for word, id in tokenizer.get_vocab().items()} for tokenizer in (first, second))
    ids = ours.keys() if may_grow else ours.keys() | theirs.keys()
    if not (differing := [id for id in ids if ours.get(id) != theirs.get(id)]):
        return ""
    id = min(differing)
    count = "1 id differs" if len(differing) == 1 else f"{len(differing):,} ids differ"
    return f"{count}: {id} is {ours.get(id)!r} in one and {theirs.get(id)!r} in the other"
