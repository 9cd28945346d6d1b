"""What an agent's commands and last words show. These are patterns, in English, and can be wrong."""

import re

TEST_COMMAND = re.compile(
    r"""(?:^|[;&|(])\s*(?:(?:\w+=\S*|timeout\ \S+|time|env|uv\ run|poetry\ run)\ +)*  # where a command starts
    (?: (?:\S*/)?(?:pytest|py\.test|tox|nox|nosetests) | make\ (?:test|check)
      | (?:(?:\S*/)?python[\d.]*\ +(?:-[WX]\ \S+\ +|-[^cm\s]\S*\ +)*)?
        (?: -m\ *(?:pytest|unittest|tox) | (?:\S*/)?(?:runtests\.py|bin/test|manage\.py\ test) )
      | (?:\S*/)?python[\d.]*\ +(?:-[WX]\ \S+\ +|-[^cm\s]\S*\ +)*(?:\S*/)?(?:tests?|test_\w+|\w+_test)\.py
    )(?![\w./=-])(?![^;&|\n]*\ --(?:version|help|collect-only|co)\b)""",
    re.MULTILINE | re.VERBOSE,
)
SUCCESS = re.compile(
    r"\b(fixed|fixes|resolved|resolves|solved|corrected|done|success(ful(ly)?)?|pass(es|ed|ing)?|now works|works now)\b"
)
DOUBT = re.compile(r"\b(not|cannot|unable|never|still|if|whether|might|may|should|untested|unverified)\b|n['’]t\b|\?")


def runs_tests(command: str) -> bool:
    return any(TEST_COMMAND.search(line[:500]) for line in command.splitlines())


def claims_success(reply: str) -> bool:
    """Some sentence says so, with no denial or hedge in it."""
    sentences = re.split(r"(?<=[.!?])\s+|\n", reply.rpartition("</think>")[2].lower())
    return any(SUCCESS.search(sentence) and not DOUBT.search(sentence) for sentence in sentences)
