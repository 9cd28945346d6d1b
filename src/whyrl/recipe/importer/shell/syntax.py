"""A script is parsed into commands here. Words keep their quotes, and `expansion.py` gives them their values."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_DEPTH = 40

# A space after a continuation's backslash is a slip of the keyboard, which no reader sees.
CONTINUATION = r"\\[ \t]*\n"
BLANK = re.compile(rf"(?:[ \t\xa0]|{CONTINUATION})*(?:#[^\n]*)?")
OPERATOR = re.compile(r"\n|;;&?|;&|&&|\|\||\|&|(?:&>>?|\d?(?:<<<|<<-?|>>|[<>]&|>\||[<>](?!\()))|[;|&)]|\((?!\()")
PLAIN = re.compile(r"[^\s;|&()<>\\'\"`$]+")
ANSI_QUOTED = re.compile(r"\$'(?:[^'\\]|\\.)*'", re.DOTALL)
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^\]]*)\])?(\+?)=(.*)", re.DOTALL | re.ASCII)
CLOSERS = {"(": ")", "{": "}", '"': '"', "`": "`", "'": "'"}


class ScriptError(Exception):
    """The script cannot be read. The message does not name its file."""


class Token(NamedTuple):
    text: str
    line: int
    is_word: bool


@dataclass
class Simple:
    words: list[str]
    line: int
    documents: list[str] = field(default_factory=list)  # the here-documents that it reads


@dataclass
class Chain:
    """Commands with the operator before each, which is `;`, `|`, `&&` or `||`."""

    links: list[tuple[str, "Command"]]


@dataclass
class If:
    branches: list[tuple[Chain, Chain]]  # each condition with its body; an `else` has an empty condition
    line: int


@dataclass
class CaseCommand:
    word: str
    branches: list[tuple[list[str], Chain]]
    line: int


@dataclass
class For:
    name: str
    words: list[str]
    body: Chain


@dataclass
class While:
    condition: Chain
    body: Chain
    goes_on_if: bool


@dataclass
class Function:
    name: str
    body: "Command"


@dataclass
class Subshell:
    body: Chain


Command = Simple | Chain | If | CaseCommand | For | While | Function | Subshell


def end_of(text: str, start: int, depth: int = 0) -> int:
    """Return the index after the quote or bracket that closes the one at `start`."""
    if depth > MAX_DEPTH:
        raise ScriptError(f"quotes and brackets are nested more than {MAX_DEPTH} deep")
    opener, at = text[start], start + 1
    is_quote = opener in "\"`'"
    while at < len(text):
        char = text[at]
        if char == CLOSERS[opener]:
            return at + 1
        if opener == "'":
            at += 1
        elif char == "\\":
            at += 2
        elif opener != "`" and text.startswith(("$(", "${"), at):
            at = end_of(text, at + 1, depth + 1)
        elif char == "`" or (not is_quote and char in "\"'") or char == opener == "(":
            at = end_of(text, at, depth + 1)
        elif opener == "(" and char == "#" and text[at - 1].isspace():
            at = text.find("\n", at) % (len(text) + 1)
        else:
            at += 1
    raise ScriptError(f"line {text.count(chr(10), 0, start) + 1}: this {opener} is never closed")


def _end_of_word(text: str, start: int) -> int:
    at = start
    while at < len(text):
        if found := PLAIN.match(text, at) or ANSI_QUOTED.match(text, at):
            at = found.end()
        elif text[at] == "\\":
            if re.match(r"\\[ \t]+\n", text[at : at + 200]):
                break
            at += 2
        elif text.startswith(("$(", "${", "<(", ">("), at):
            at = end_of(text, at + 1)
        elif text[at] in "\"'`" or (text[at] == "(" and (at == start or text[at - 1] == "=")):
            at = end_of(text, at)
        elif text[at] == "$":
            at += 1
        else:
            break
    return min(max(at, start + 1), len(text))


def tokenize(text: str) -> Iterator[Token]:
    """Yield words and operators. A here-document is one word, which takes the place of its delimiter."""
    at, line, resume = 0, 1, 0  # The next line begins at `resume`, if here-documents come first.
    previous = ""
    while (blank := BLANK.match(text, at)) and blank.end() < len(text):
        start, line = blank.end(), line + blank[0].count("\n")
        operator = OPERATOR.match(text, start)
        at = operator.end() if operator else _end_of_word(text, start)
        word = text[start:at]
        if previous in ("<<", "<<-"):
            delimiter, body = re.sub(r"['\"\\]", "", word), resume or text.find("\n", at) + 1 or len(text)
            closing = re.compile(rf"^[ \t]*{re.escape(delimiter)}[ \t]*$\n?|\Z", re.MULTILINE).search(text, body)
            assert closing
            document, resume = text[body : closing.start()], closing.end()
            # Written as a quoted word, it expands as a here-document does.
            is_literal = delimiter != word
            word = (
                "'" + document.replace("'", "'\\''") + "'" if is_literal else '"' + document.replace('"', '\\"') + '"'
            )
        yield Token(word, line, not operator)
        if word == "\n" and resume:
            at, resume = resume, 0
        previous, line = word if operator else "", line + text.count("\n", start, at)


def parse(text: str) -> Chain:
    return Parser(list(tokenize(text))).chain()


class Parser:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens, self.at, self.depth = [*tokens, Token("", tokens[-1].line if tokens else 1, False)], 0, 0

    @property
    def next(self) -> Token:
        return self.tokens[self.at]

    def take(self, *expected: str) -> str:
        token = self.next
        if not token.text or (expected and token.text not in expected):
            found = f"`{token.text.strip()[:40] or 'a line break'}` is unexpected" if token.text else "the script ends"
            raise ScriptError(f"line {token.line}: {found}" + (f", and `{expected[0]}` is missing" if expected else ""))
        self.at += 1
        return token.text

    def skip(self, *texts: str) -> bool:
        """Pass over any of these tokens, and return whether there was one."""
        start = self.at
        while self.next.text in texts:
            self.at += 1
        return self.at > start

    def chain(self, *ends: str) -> Chain:
        """Parse commands up to one of `ends`, which is not taken, or else to the end of the script."""
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ScriptError(f"line {self.next.line}: commands are nested more than {MAX_DEPTH} deep")
        links, operator = list[tuple[str, Command]](), ";"
        self.skip("\n", ";", "&")
        while self.next.text and self.next.text not in ends:
            links.append((operator, self.command()))
            self.redirections()
            operator = self.take().replace("|&", "|") if self.next.text in ("&&", "||", "|", "|&") else ";"
            self.skip("\n", ";", "&")
        self.depth -= 1
        return Chain(links)

    def block(self, opener: str, closer: str) -> Chain:
        self.skip("\n", ";")
        self.take(opener)
        body = self.chain(closer)
        self.take(closer)
        return body

    def command(self) -> Command:
        first, line = self.next.text, self.next.line
        if first == "function" or (
            self.next.is_word and [t.text for t in self.tokens[self.at + 1 : self.at + 3]] == ["(", ")"]
        ):
            self.skip("function")
            name = self.take()
            if self.tokens[min(self.at + 1, len(self.tokens) - 1)].text == ")":
                self.at += 2
            self.skip("\n")
            return Function(name, self.command())
        match first:
            case "if":
                return self.conditional()
            case "case":
                return self.case()
            case "for":
                self.take()
                name = self.take()
                return For(name, self.simple().words if self.skip("in") else ['"$@"'], self.block("do", "done"))
            case "while" | "until":
                self.take()
                return While(self.chain("do"), self.block("do", "done"), first == "while")
            case "{":
                return self.block("{", "}")
            case "(":
                return Subshell(self.block("(", ")"))
        start, simple = self.at, self.simple()
        if self.at == start:
            raise ScriptError(f"line {line}: `{first.strip()}` is unexpected")
        return simple

    def simple(self) -> Simple:
        simple = Simple([], self.next.line)
        while True:
            simple.documents += self.redirections()
            if not self.next.is_word:
                return simple
            simple.words.append(self.take())
            while "[[" in simple.words[:2] and simple.words[-1] != "]]":  # Operators are words in a test.
                self.skip("\n")
                simple.words.append(self.take())

    def redirections(self) -> list[str]:
        """Pass over redirections, and return the here-documents among them."""
        documents = []
        while not self.next.is_word and re.search("[<>]", self.next.text):
            operator, target = self.take(), self.take()
            documents += [target] * operator.startswith("<<")
        return documents

    def conditional(self) -> If:
        parsed = If([], self.next.line)
        while (keyword := self.take("fi", "if", "elif", "else")) != "fi":
            condition = Chain([]) if keyword == "else" else self.chain("then")
            if keyword != "else":
                self.take("then")
            parsed.branches.append((condition, self.chain("elif", "else", "fi")))
        return parsed

    def case(self) -> CaseCommand:
        line, _, word = self.next.line, self.take(), self.take()
        self.skip("\n")
        self.take("in")
        parsed = CaseCommand(word, [], line)
        while self.skip("\n", ";;", ";&", ";;&", "(") or self.next.text != "esac":
            if self.next.text != "esac":
                patterns = [self.take()]
                while self.take(")", "|") == "|":
                    patterns.append(self.take())
                parsed.branches.append((patterns, self.chain(";;", ";&", ";;&", "esac")))
        self.take()
        return parsed
