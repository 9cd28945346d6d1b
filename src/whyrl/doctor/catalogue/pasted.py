"""Pasted logs and tracebacks, reduced to what they say. Prose passes through unchanged."""

import re
from math import inf

from whyrl.doctor.catalogue.terms import NUMBER

COLOUR = re.compile(r"\x1b\[[\d;]*m")
# A frame of a traceback, and the line of source under it. Both name code that only passed the error on.
FRAME = re.compile(r'^.{0,80}File ".{0,400}", line \d+, in \S+$(?:\n.{0,80}?    \S.*)?', re.MULTILINE)
METRIC = re.compile(
    r"""(?<![\w/@-])(?P<key>[a-z][\w/@-]{0,80})['"]? ?[:=] ?"""
    rf"""(?:np\.float\d\d\()?['"]?(?P<value>{NUMBER}|-?nan|-?inf)\b""",
    re.IGNORECASE,
)

ZERO_LOSS = "loss is zero"
# In a row of metrics most values are unremarkable. Each rule: keys, the values that are news, and that news in words.
REMARKS = (
    (r"frac_reward_zero_std|zero_variance", 0.8, 1, "frac_reward_zero_std stays at 1"),
    (r"clipped_ratio|response_length/clip_ratio|truncated(_rat\w+)?", 0.3, 1, "completions are truncated at the limit"),
    (r"grad_norm", 0, 0, "grad_norm is zero"),
    (r"grad_norm", 100, inf, "grad_norm explodes"),
    (r"(pg_)?loss", -1e-3, 1e-3, ZERO_LOSS),
    (r"reward|score/mean", 0, 0, "reward is zero"),
    (r"reward_std", 0, 0, "reward_std is zero"),
    (r"kl(_loss)?", 5, inf, "KL explodes"),
    (r"entropy(_loss)?", 4, inf, "entropy explodes"),
    (r"entropy", 0, 0.03, "entropy is very low"),
    (r"completion_length|mean_length|response_length(/mean)?", 0, 5, "response length drops to a few tokens"),
    (r"logp_difference/mean|logprob_abs_diff|probs_diff_mean|mismatch", 0.1, inf, "logprob mismatch is large"),
    (r"importance_sampling_ratio/mean", 0, 0.7, "importance_sampling_ratio is low"),
    (r"rewards/\w*(format|accuracy|correct)\w*(/mean)?", 0, 0, "one of my reward functions is always zero"),
)


def gist(text: str) -> str:
    text = FRAME.sub("", COLOUR.sub("", text))
    return "\n".join(dict.fromkeys(map(_line, text.splitlines())))


def _line(line: str) -> str:
    if len(METRIC.findall(line)) < 3:  # a sentence that quotes a value or two
        return line
    said = METRIC.sub(_remark, line)
    # A zero loss is the puzzle only when nothing else in the row is odd.
    odd = any(words in said for *_, words in REMARKS if words != ZERO_LOSS)
    return said.replace(ZERO_LOSS, "") if odd else said


def _remark(metric: re.Match[str]) -> str:
    for keys, low, high, words in REMARKS:
        if re.search(f"(?:^|/)(?:{keys})$", metric["key"]) and low <= float(metric["value"]) <= high:
            return f"; {words};"
    return ""
