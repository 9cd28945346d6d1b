"""Replace secrets by `***` in whatever whyrl prints, renders, stores or sends.

A secret is recognised by its context (a URL's password, the value of `--api-key`), its format (`hf_...`), or its
value (that of a secret environment variable, or one given to `remember`). Masking takes time linear in the text.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

MASK = "***"
MAX_REMEMBERED = 256
MAX_RECURRING = 16  # of the secrets that one text gives away, those that are also looked for in the rest of it
# These keys of a record hold a data set's or a model's own text, in which `password="x"` is the task, not a secret.
CONTENT_KEYS = frozenset("id prompt answer completion patch model_patch system_prompt criteria tools".split())  # noqa: SIM905
CONTENT_KEYS |= {"learned", "intended", "with_success"}  # The audit's patterns quote completions.

Span = tuple[int, int]

TOKEN_FORMATS = re.compile(
    r"""(?<![A-Za-z0-9])(?:
      (?:hf|api_org|gh[pousr]|gsk|r8|npm)_[A-Za-z0-9]{20,}+
    | (?:github_pat|wandb_v1|[sr]k_live|[sr]k_test|lsv2_[ps][tk])_\w{16,}+
    | (?<![-_])(?:sk|xai|pplx|nvapi|tvly|glpat|pypi|xox[abeprs]|xapp)-(?=[\w-]{0,40}(?:\d|[A-Z]))[\w-]{20,}+
    | (?:AKIA|ASIA)[A-Z0-9]{16}(?![A-Za-z0-9])
    | (?:AIza|ya29\.)[\w-]{30,}+
    | (?<![-_])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+
    | -----BEGIN[A-Z ]{0,20}\ PRIVATE\ KEY-----(?:[A-Za-z0-9+/=]{16,}+|[\r\n]|\\n)*+
    )""",
    re.VERBOSE | re.ASCII,
)
# In each of these, the group is the secret.
CONTEXTS = tuple(
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        r"://[^\s/:\[\"'<>]{0,128}+:(?!\d{1,5}[/?#,])([^\s\"<>]{1,256})@(?=[\w\[])",  # scheme://user:PASSWORD@host
        r"://(?=[\w.~%-]{0,256}\d)([\w.~%-]{16,256}+):?@",  # scheme://TOKEN@host
        r"(?:hooks\.slack\.com/\w{1,20}|discord(?:app)?\.com/api/webhooks|webhook\.office\.com)/([\w/@.-]++)",
        r"api\.telegram\.org/bot([\w:-]++)",
        r"[?&](?:amp;)?(?:key|sig|[\w-]{0,20}signature|pass|pw|jwt|session_?id)=([^\s&#\"'<>)\\\x1b]++)",
        r"authorization[\"'\\\]]{0,3} ?[:=,] ?b?[\"'\\]{0,2}(?:bearer|basic|token|api-?key|key) ([\w.~+/=-]++)",
        r"bearer (?=[\w.~+/=-]{0,64}\d)([\w.~+/=-]{12,}+)",
        r"cookie[\"']?: ?b?[\"']?([\w.-]{1,64}+=[^\r\n\"'\\]++)",
        r"curl [^\n]{0,200}?(?:-u|--user) [\"']?[^\s:]{1,64}+:([^\s\"']++)",
        r"(?:docker|podman|registry) login [^\n]{0,200}?-p [\"']?([^\s\"']++)",
        r"(?:login\((?:key=)?|auth=?\((?:[\"'][^\"'\n]{0,64}[\"'], ?))[\"']([^\"'\n]{4,256}+)[\"']",
        r"wandb login (?:--relogin )?([\w-]{32,}+)",
    )
)
LAST_WORDS = r"key|token|secret|password|passwd|passphrase|pwd|_pass|_pat|credentials?|auth|authorization"
# The end of a name that may be a secret's, and what stands between it and its value.
LABEL = re.compile(
    rf"(?:{LAST_WORDS})(?P<joint>(?:\\?[\"'])?\]?(?:[ \t]{{0,40}}[:=](?![:=])[ \t]{{0,8}}|,\s{{0,40}}|[ \t]{{1,8}}))",
    re.IGNORECASE,
)
NOT_IN_NAME = re.compile(r"\x1b\[[\d;]*m|[^\w-]")
QUOTED = re.compile(r"\[?b?(\\?[\"'])((?:(?!\1)[^\r\n]){1,2048}+)\1")
BARE = re.compile(r"[^\s\"'`,;<>\\\x1b]{1,256}+")
BARE_REST = re.compile(r"[^\s\"'`,;<>\\\x1b]*+")
NEXT_FIELD = re.compile(r"[&#][\w.-]{1,40}=")
NEXT_ITEM = re.compile(r",\s{0,40}(?=[\"'][^-])")

# The value of such a name is a secret, whatever it looks like.
SECRET_NAME = re.compile(
    r"(?:api|access|secret|private|account|subscription|license|master|auth|client|app|wandb|openai)_?key$"
    r"|(?:api|access|auth|refresh|bearer|session|security|secret|private|hub|hf|github|gh|bot)_?token$"
    r"|(?:secret|password|passwd|passphrase|_pwd)$"
)
# The value of such a name is a secret if it looks like one.
AMBIGUOUS_NAME = re.compile(r"(?:^|_)(?:token|credentials?|auth|authorization|pwd)$")
AMBIGUOUS_VARIABLE = re.compile(r"_(?:KEY|PASS|PAT)$")
TOKENIZER_NAME = re.compile(
    r"(?:^|_)(?:[be]o[stm]|pad|unk|sep|cls|mask|stop|special|start|end|next|first|last|per|image|video|audio)_token$"
)
PLACEHOLDER = re.compile(
    r"\*+|\.\.\.|none|null|nil|true|false|empty|dummy|unset|required|missing|invalid|str|password|secret|token"
    r"|<.*>|\$\{.*\}?|(?-i:\$[A-Z_]+)|\{[^{}]*\}?|%s|\[?redacted\]?|\[\]?",
    re.IGNORECASE,
)
# `os.environ[`, `get_key(`, `args.api_key` and `api_key`, as the source lines of a traceback have them.
CODE = re.compile(rf"[A-Za-z_][A-Za-z_.]*[(\[].*|(?:self|args|cfg|config|settings)\.[\w.]+|[a-z_.]*(?i:{LAST_WORDS})")
ARITHMETIC = re.compile(r"[\d.,]{1,5}|\d*\.\d+(?:e-?\d+)?|[\d.,(]+[-+*/^=!x×][-+*/^=!x×\d.,()]*")

remembered: dict[str, None] = {}


def mask(text: str, *, is_content: bool = False) -> str:
    """Return `text` with each secret in it replaced by `***`. A prompt or a completion `is_content`: see `masked`."""
    return _mask(text, _known_secrets(), is_content=is_content)


def masked(document: Any) -> Any:
    """Return a copy of nested mappings and lists with every string masked.

    A key or a preceding flag can mark a value as a secret. Under `CONTENT_KEYS`, and in the chat messages that are
    not a tool's, only known values and well-known formats are masked, so that the text can still be trained on.
    """
    return _mask_nested(document, _known_secrets(), is_content=False)


def remember(document: Any) -> None:
    """Record the secrets in a text, or in nested settings, so that they are masked wherever they recur."""
    remember_values(_find_secrets(document))


def remember_values(secrets: Iterable[str]) -> None:
    """Record values that are known to be secret, so that they are masked wherever they occur."""
    for secret in filter(_is_distinctive, secrets):
        remembered.update(dict.fromkeys((secret, unquote(secret), quote(secret, safe="", errors="replace"))))
        while len(remembered) > MAX_REMEMBERED:
            del remembered[next(iter(remembered))]


def _is_random(value: str) -> bool:
    """Return whether `value` could be a generated key, as opposed to a word, a number or a path."""
    if len(value) < 8 or not re.fullmatch(r"[\w.~+/=%:!@#$^&*-]+", value, re.ASCII) or value[0] in "/~.":
        return False
    has_letters = bool(re.search("[A-Za-z]", value)) and not ARITHMETIC.fullmatch(value)
    return has_letters and (len(value) >= 16 or bool(re.search(r"\d|[a-z][A-Z].*[a-z][A-Z]", value)))


def _mask(text: str, known: tuple[str, ...], *, is_content: bool = False) -> str:
    spans = [found.span() for found in TOKEN_FORMATS.finditer(text)]
    if not is_content:
        by_context = list(_find_by_context(text))
        recurring = dict.fromkeys(filter(_is_random, (text[start:end] for start, end in by_context)))
        spans, known = spans + by_context, (*known, *islice(recurring, MAX_RECURRING))
    for secret in known:
        if secret in text:  # A short one could be a part of an ordinary word or number.
            pattern = re.escape(secret) if len(secret) >= 12 else rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"
            spans += [found.span() for found in re.finditer(pattern, text)]
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _find_by_context(text: str) -> Iterator[Span]:
    """Yield the spans of the secrets that can be recognised from the text around them."""
    for pattern in CONTEXTS:
        yield from (found.span(1) for found in pattern.finditer(text) if not PLACEHOLDER.fullmatch(found[1]))
    position = 0
    while label := LABEL.search(text, position):
        spans = _values_after(label, text)
        yield from spans
        position = spans[-1][1] if spans else label.end()


def _values_after(label: re.Match[str], text: str) -> list[Span]:
    """Find the secrets of `name=value`, `"name": "value"`, `--name value` or `"--name", "value"`."""
    end, joint = label.start("joint"), label["joint"]
    name = NOT_IN_NAME.split(text[max(0, end - 64) : end])[-1]
    is_flag = name.startswith("--")
    if not (is_flag or ":" in joint or "=" in joint) or not _may_be_secret(name):
        return []
    spans, position = [], label.end()
    is_list = "," in joint or text.startswith("[", position)
    while (quoted := QUOTED.match(text, position)) and _is_secret(name, quoted[2]):
        spans.append(quoted.span(2))
        if not (is_list and (item := NEXT_ITEM.match(text, quoted.end()))):
            break
        position = item.end()
    if spans or is_list or not (bare := BARE.match(text, position)):
        return spans
    value = NEXT_FIELD.split(bare[0], maxsplit=1)[0].rstrip(".:)]}")
    if not value or value.startswith("--") or PLACEHOLDER.fullmatch(value):
        return []
    if joint == "=" and text.endswith(("?", "&"), 0, end - len(name)):  # in a URL's query
        is_secret = True
    elif is_flag:
        is_secret = _is_secret(name, value)
    else:  # In prose, as in "the password: four digits", the next word is seldom the secret.
        is_last_word = len(value) >= 8 and not value.isdecimal() and text[bare.end() : bare.end() + 1] in "\r\n"
        is_value = (joint == "=" or is_last_word or _is_random(value)) and _is_secret(name, value)
        is_secret = is_value and not (CODE.fullmatch(value) or ARITHMETIC.fullmatch(value))
    if not is_secret:
        return []
    rest = BARE_REST.match(text, bare.end()) if value == bare[0] else None
    return [(position, rest.end() if rest else position + len(value))]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-./]", "_", name).lower()


@lru_cache(maxsize=1024)
def _may_be_secret(name: str) -> bool:
    words = _snake_case(name)
    is_ambiguous = AMBIGUOUS_NAME.search(words) or AMBIGUOUS_VARIABLE.search(name)
    return bool(SECRET_NAME.search(words) or is_ambiguous) and not TOKENIZER_NAME.search(words)


def _is_secret(name: str, value: str) -> bool:
    if not value.strip() or not _may_be_secret(name) or PLACEHOLDER.fullmatch(value):
        return False
    is_certain = SECRET_NAME.search(_snake_case(name)) or name == "--token"
    return bool(is_certain) or _is_random(value)


def _is_distinctive(secret: str) -> bool:
    """Return whether a secret is unusual enough to be masked wherever it occurs."""
    return len(secret) >= (10 if secret.isdecimal() else 6) and MASK not in secret and not PLACEHOLDER.fullmatch(secret)


def _known_secrets() -> tuple[str, ...]:
    """Return the known secret values. The environment is reread, since importing a reward may load a `.env` file."""
    return (*remembered, *_environment_secrets(tuple(os.environ.items())))


@lru_cache(maxsize=1)
def _environment_secrets(variables: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    secrets = []
    for name, value in variables:
        is_path = value.startswith(("/", "~")) and os.path.exists(value)  # noqa: PTH110 (never raises)
        if name.endswith(("WEBHOOK", "WEBHOOK_URL")) or (_is_secret(name.rstrip("_0123456789"), value.strip())):
            secrets += [] if is_path else [value.strip()]
        secrets += [found[1] for found in CONTEXTS[0].finditer(value)]  # as in HTTPS_PROXY or DATABASE_URL
    return tuple(filter(_is_distinctive, secrets))


def _pair_with_flags(items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Pair each item of an argument list with the flag that it follows."""
    flag = ""
    for item in items:
        is_flag = isinstance(item, str) and bool(re.match(r"--|-[a-z]{1,4}$", item))
        yield "" if is_flag else flag, item
        if is_flag:
            flag = "" if "=" in item else item


def _mask_nested(value: Any, known: tuple[str, ...], *, is_content: bool, name: str = "") -> Any:
    if isinstance(value, str):
        is_whole = not is_content and name and _is_secret(name, value)
        return MASK if is_whole else _mask(value, known, is_content=is_content)
    if isinstance(value, Mapping):
        is_content = is_content or value.get("role") in ("system", "user", "assistant")
        return {
            _mask(key, known, is_content=True) if isinstance(key, str) else key: _mask_nested(
                item, known, is_content=is_content or key in CONTENT_KEYS, name=str(key)
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        if set(map(type, value)) <= {int, float}:  # such as token ids, which are many
            return value
        items = _pair_with_flags(value)
        return [_mask_nested(item, known, is_content=is_content, name=flag or name) for flag, item in items]
    return value


def _find_secrets(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, str):
        yield from [value] if _is_secret(name, value) else (value[start:end] for start, end in _find_by_context(value))
        if name.endswith("url"):  # A server may give its key any name.
            yield from (item for _, item in parse_qsl(value.partition("?")[2]) if len(item) >= 16 and _is_random(item))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if str(key).rpartition(".")[2] not in CONTENT_KEYS:
                yield from _find_secrets(item, str(key))
    elif isinstance(value, list | tuple):
        for flag, item in _pair_with_flags(value):
            yield from _find_secrets(item, flag or name)
