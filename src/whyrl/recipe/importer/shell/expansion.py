"""A word gets its value here, from quotes, variables, arrays and arithmetic.

What only a run could tell stays in the value: a variable that the script never sets as `${NAME}`, and a command's
output as `$(command)`. The environment is never read.
"""

import ast
import codecs
import operator
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from whyrl.recipe.importer.shell.syntax import ANSI_QUOTED, ScriptError, end_of, tokenize

MAX_WORK = 5_000_000  # in characters that are read or produced
MAX_PATTERN_TEXT = 500  # A pattern is matched against each part of a value, so only a short one.

UNSET = re.compile(r"\$\{\w+\}")
UNKNOWN = re.compile(r"\$\{[^{}]*\}|\$\([^()]*\)")
BARE_NAME = re.compile(r"\$([A-Za-z_]\w*|[0-9@*#?$!])", re.ASCII)
PARAMETER = re.compile(
    r"([#!](?=[\w@*]))?(\w+|[@*#?$!])(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,|:|)(.*)", re.DOTALL
)
OPERATIONS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1),
    ast.Mod: lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
    ast.Pow: lambda a, b: int(a ** min(b, 64)),
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Piece(NamedTuple):
    text: str
    is_split: bool = False  # It came from an unquoted expansion, so white space divides it into words.
    ends_word: bool = False  # Another element of a quoted array follows.


@dataclass
class Expander:
    variables: dict[str, list[str]] = field(default_factory=dict)  # A plain variable is an array of one element.
    arguments: list[str] = field(default_factory=list)
    read: set[str] = field(default_factory=set)  # the variables that have been expanded
    work: int = 0

    def charge(self, amount: int) -> None:
        self.work += amount
        if self.work > MAX_WORK:
            raise ScriptError(f"it expands to more than {MAX_WORK:,} characters")

    def text(self, word: str) -> str:
        """Expand a word without splitting it, as on the right of an assignment."""
        return "".join(piece.text + " " * piece.ends_word for piece in self.pieces(word))

    def words(self, words: list[str]) -> list[str]:
        """Expand a command's words, each of which gives any number of arguments."""
        expanded: list[list[str]] = []
        for word in words:
            is_open = False
            for piece in self.pieces(word):
                for number, part in enumerate(re.split(r"\s+", piece.text) if piece.is_split else [piece.text]):
                    is_open = is_open and not number
                    if part or not piece.is_split:
                        expanded += [] if is_open else [[]]
                        expanded[-1].append(part)
                        is_open = not piece.ends_word
        return ["".join(parts) for parts in expanded]

    def pieces(self, word: str, is_quoted: bool = False) -> Iterator[Piece]:
        self.charge(len(word) + 10)
        at = 0
        while at < len(word):
            char, end = word[at], at + 1
            if char == "\\":
                escaped, end = word[at + 1 : at + 2], at + 2
                if escaped != "\n":
                    yield Piece("\\" * (is_quoted and escaped not in '$`"\\') + escaped)
            elif char == "'" and not is_quoted:
                yield Piece(word[at + 1 : (end := end_of(word, at)) - 1])
            elif char == '"':
                inner = word[at + 1 : (end := end_of(word, at)) - 1]
                yield from self.pieces(inner, is_quoted=True) if inner else [Piece("")]
            elif not is_quoted and (found := ANSI_QUOTED.match(word, at)):
                raw, end = found[0][2:-1].encode("latin-1", "backslashreplace"), found.end()
                yield Piece(codecs.decode(raw, "unicode_escape", "replace"))
            elif char == "`":
                yield Piece(self.output_of(word[at + 1 : (end := end_of(word, at)) - 1]), not is_quoted)
            elif word.startswith("$(", at):
                inner = word[at + 2 : (end := end_of(word, at + 1)) - 1]
                is_sum = inner.startswith("(") and end_of(inner, 0) == len(inner)
                yield Piece(self.arithmetic(inner) if is_sum else self.output_of(inner), not is_quoted)
            elif word.startswith("${", at):
                yield from self.parameter(word[at + 2 : (end := end_of(word, at + 1)) - 1], is_quoted)
            elif found := BARE_NAME.match(word, at):
                yield from self.parameter(found[1], is_quoted)
                end = found.end()
            else:
                yield Piece(char)
            at = end

    def lookup(self, name: str, index: str | None = None) -> list[str] | None:
        """Return the elements that a name selects, or None if it is not set."""
        self.read.add(name)
        if name in ("@", "*"):
            return self.arguments
        if name == "#":
            return [str(len(self.arguments))]
        if name.isdecimal() and len(name) < 4 and int(name) and name not in self.variables:
            return self.arguments[int(name) - 1 : int(name)] or None
        values = self.variables.get(name)
        if values is None or index in ("@", "*"):
            return values
        position = self.arithmetic(index) if index else "0"
        if UNKNOWN.search(position):
            return [f"$({name}[])"]
        return values[int(position) :][:1] or None

    def parameter(self, source: str, is_quoted: bool) -> Iterator[Piece]:
        """Expand what stands between `${` and `}`."""
        found = PARAMETER.fullmatch(source)
        if not found or found[1] == "!" or (found[5] and not found[4]):
            yield Piece("${" + re.sub(r"[^\w.:,]", "", source) + "}")  # It may be Hydra's own interpolation.
            return
        length, name, index, action, operand = found.groups()
        values, is_array = self.lookup(name, index), "@" in (name, index) or "*" in (name, index)
        self.charge(sum(map(len, values or ())) + len(values or ()))
        # A variable that was copied from an unset one is empty.
        is_missing = values is None or (action.startswith(":") and not UNSET.sub("", "".join(values)))
        kind = action[-1:]
        if kind == "=" and is_missing:
            values = self.variables[name] = ["".join(piece.text for piece in self.pieces(operand, is_quoted))]
        elif kind in ("-", "+") and is_missing == (kind == "-"):
            for piece in self.pieces(operand, is_quoted):
                yield piece if is_quoted or re.search("['\"\\\\]", operand) else piece._replace(is_split=True)
            return
        elif kind == "+":
            values = [""]
        elif length:
            values = [str(len(values or ()) if is_array else len("".join(values or ())))]
        elif values is None:
            values = [] if is_array else ["${" + name + "}"]
        elif action == ":":
            values = self.slice(values, operand, is_array, first=int(name in ("@", "*")))
        elif kind and kind not in "-=?":
            values = [self.edit(value, action, operand) for value in values]
        if not is_quoted or "*" in (name, index):
            values = [" ".join(values)]
        for number, value in enumerate(values, 1):
            yield Piece(value, not is_quoted, number < len(values))

    def slice(self, values: list[str], operand: str, is_array: bool, first: int) -> list[str]:
        bounds = [self.arithmetic(each.strip() or "0") for each in operand.split(":")[:2]]
        if any(map(UNKNOWN.search, bounds if is_array else [*bounds, *values])):
            return ["$(slice)"]
        start, *count = map(int, bounds)
        start, stop = max(0, start - first) if start >= 0 else start, count[0] if count else None
        return values[start:][:stop] if is_array else [values[0][start:][:stop]]

    def edit(self, value: str, action: str, operand: str) -> str:
        """Change the case of a value, remove a prefix or a suffix, or replace a part."""
        if UNKNOWN.search(value) or len(value) > MAX_PATTERN_TEXT:
            return "$(edited)"
        if action in ("^^", ",,"):
            return value.upper() if action == "^^" else value.lower()
        if action[0] == "/":
            pattern, *replacement = map(self.text, re.split(r"(?<!\\)/", operand, maxsplit=1))
            if not pattern or re.search(r"[*?\[]|^[#%]", pattern):
                return "$(edited)"
            self.charge(len(value) * len("".join(replacement)))
            return value.replace(pattern, "".join(replacement), 1 if action == "/" else -1)
        pattern, cuts = self.text(operand), range(len(value) + 1)
        self.charge(len(value) * (len(pattern) + 1))
        if action[0] == "#":
            left = [value[cut:] for cut in cuts if fnmatchcase(value[:cut], pattern)]
        else:
            left = [value[:cut] for cut in cuts if fnmatchcase(value[cut:], pattern)]
        return (min if len(action) == 2 else max)(left, key=len, default=value)

    def arithmetic(self, source: str) -> str:
        """Evaluate integer arithmetic, or return a placeholder that names what is unknown."""
        text = re.sub(r"(?<![\w${(])\(?[A-Za-z_]\w*|(?<!\$)\([A-Za-z_]\w*", self._operand, self.text(source))
        if unknown := UNKNOWN.search(text):
            return unknown[0] if unknown[0][1] == "(" else f"$({unknown[0][2:-1]})"
        try:
            return str(_evaluate(ast.parse(" ".join(text[:1000].split()) + "?" * (len(text) > 1000), mode="eval").body))
        except (SyntaxError, ValueError, ArithmeticError, KeyError, RecursionError, MemoryError):
            return "$(arithmetic)"

    def _operand(self, found: re.Match[str]) -> str:
        name = found[0].lstrip("(")
        value = "".join(self.lookup(name) or ["${" + name + "}"])
        self.charge(len(value))
        return "(" * found[0].startswith("(") + f"( {value})"

    def output_of(self, source: str) -> str:
        """Return a command's output if it is one of a few that only compute, and otherwise a placeholder."""
        tokens = list(tokenize(source.strip()))
        name = re.sub(r"[^\w.-]", "", tokens[0].text)[:30] if tokens else ""
        if all(token.is_word for token in tokens) and name in ("expr", "echo", "basename", "dirname", "pwd"):
            match self.words([token.text for token in tokens]):
                case ["expr", *terms]:
                    return self.arithmetic(" ".join(terms))
                case ["echo", *terms] if not any(term.startswith("-") for term in terms[:1]):
                    return " ".join(terms)
                case ["basename", path] if not UNKNOWN.search(path):
                    return posixpath.basename(path.rstrip("/"))
                case ["dirname", path] if not UNKNOWN.search(path):
                    return posixpath.dirname(path.rstrip("/")) or "."
                case ["pwd"]:
                    return "."
        return f"$({name})"


def _evaluate(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.BinOp(left, action, right) | ast.Compare(left, [action], [right]):
            if abs(result := int(OPERATIONS[type(action)](_evaluate(left), _evaluate(right)))) < 2**63:
                return result
    raise ValueError("not arithmetic on 64-bit integers")
