"""A script is followed from top to bottom as if it had no arguments, and the commands that it would run are listed."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from whyrl.files.masking import remember
from whyrl.recipe.importer.shell import syntax
from whyrl.recipe.importer.shell.conditions import decide, negate
from whyrl.recipe.importer.shell.expansion import UNKNOWN, UNSET, Expander
from whyrl.recipe.importer.shell.syntax import ASSIGNMENT, MAX_DEPTH, Chain, Command, ScriptError, parse, tokenize

MAX_ROUNDS = 100  # of a `while` loop
DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
PRINTING = ("echo", "printf", "cat", "tee")
KNOWN_VARIABLES = {"HOME": "~", "PWD": "."}


class ShellCall(NamedTuple):
    words: list[str]
    line: int


class Jump(Exception):
    """`return`, `break` or `continue`."""


@dataclass
class Trace:
    is_wanted: Callable[[str], bool]  # It takes one argument of a command.
    is_exhaustive: bool = False  # Every branch is taken.
    shell: Expander = field(default_factory=Expander)
    calls: list[ShellCall] = field(default_factory=list)  # those with a wanted argument
    assumptions: list[str] = field(default_factory=list)
    functions: dict[str, Command] = field(default_factory=dict)
    undecided: dict[str, int] = field(default_factory=dict)  # the line of a condition that could change a variable
    inputs: dict[str, set[str]] = field(default_factory=dict)  # the variables that each one was computed from
    tested: set[str] = field(default_factory=set)  # the variables in the last condition, if that was decided
    exits: list[tuple[int, set[str]]] = field(default_factory=list)  # each line that ends it early, with `tested`
    depth: int = 0

    def run(self, command: Command) -> bool | None:
        """Follow a command, and return whether it would succeed, or None if only a run could tell."""
        self.shell.charge(50)
        self.depth += 1
        try:
            if self.depth > 3 * MAX_DEPTH:
                raise ScriptError("its functions call each other too deeply")
            return self.dispatch(command)
        finally:
            self.depth -= 1

    def dispatch(self, command: Command) -> bool | None:
        match command:
            case syntax.Simple():
                return self.simple(command)
            case Chain():
                return self.chain(command)
            case syntax.If(branches, line):
                self.choose([(lambda test=test: self.run(test), body) for test, body in branches], line)
            case syntax.CaseCommand(word, branches, line):
                value = UNSET.sub("", self.shell.text(word))
                self.choose([(lambda each=each: self.matches(value, each), body) for each, body in branches], line)
            case syntax.For(name, words, body):
                for value in self.shell.words(words) if name.isidentifier() else [""]:
                    self.shell.variables[name] = [f"$({name})" if re.search(r"[*]|\{.*\.\.", value) else value]
                    if not self.one_round(body):
                        break
            case syntax.While(condition, body, goes_on_if):
                for _ in range(1 if self.is_exhaustive else MAX_ROUNDS):
                    goes_on = self.run(condition) is goes_on_if or self.is_exhaustive
                    if not goes_on or not self.one_round(body) or self.calls:
                        break
            case syntax.Function(name, body):
                self.functions[name] = body
            case syntax.Subshell(body):
                outer = dict(self.shell.variables)
                self.shell.charge(len(outer))
                self.run(body)
                self.shell.variables = outer
        return True

    def chain(self, chain: Chain) -> bool | None:
        result: bool | None = True
        for operator, command in chain.links:
            needed = {"&&": True, "||": False}.get(operator)
            if needed is None or result is needed or self.is_exhaustive:
                result = self.run(command)
            elif result is None and needed:  # An unknown command is taken to succeed.
                self.doubt(command, getattr(command, "line", 0))
                result = False if self.run(command) is False else None
            elif result is None:
                self.doubt(command, getattr(command, "line", 0))
        return result

    def choose(self, branches: list[tuple[Callable[..., bool | None], Chain]], line: int) -> None:
        """Follow the first branch whose condition holds. One that cannot be decided is taken not to hold."""
        for condition, body in branches:
            if (holds := condition()) is None:
                self.doubt(Chain([(";", each) for _, each in branches]), line)
            if holds or self.is_exhaustive:
                self.run(body)
                if not self.is_exhaustive:
                    return

    def matches(self, value: str, patterns: list[str]) -> bool | None:
        if UNKNOWN.search(value) and patterns != ["*"]:
            return None
        return any(fnmatchcase(value, self.shell.text(pattern)) for pattern in patterns)

    def one_round(self, body: Chain) -> bool:
        """Follow a loop's body, and return whether the loop goes on."""
        try:
            self.run(body)
        except Jump as jump:
            if str(jump) == "return":
                raise
            return str(jump) == "continue"
        return True

    def doubt(self, command: Command, line: int) -> None:
        for name in assigned_in(command, self.shell.charge):
            self.undecided.setdefault(name, line)

    def simple(self, command: syntax.Simple) -> bool | None:
        words, self.shell.read = command.words, set()
        count = next((index for index, word in enumerate(words) if not ASSIGNMENT.fullmatch(word)), len(words))
        if count == len(words) or words[count] in DECLARATIONS:
            for word in words:
                self.assign(word)
            return True
        remember([self.shell.text(word) for word in words[:count]])
        words = words[count:]
        if words[0] == "!":
            return negate(self.run(syntax.Simple(words[1:], command.line)))
        if words[0] in ("[", "[[", "test"):
            holds = decide([self.shell.text(word) for word in (words[1:] if words[0] == "test" else words[1:-1])])
            self.tested = set() if holds is None else self.shell.read - {"#"}
            return holds
        if words[0].startswith("(("):
            return self.arithmetic(words[0][2:-2])
        return self.call(self.shell.words(words), command)

    def arithmetic(self, source: str) -> bool | None:
        if changed := re.match(r"\s*(\w+)\s*(\+\+|--|[-+*/]?=(?!=))(.*)", source, re.DOTALL):
            name, action, operand = changed.groups()
            formula = operand if action == "=" else f"{name} {action[0]} ({operand.strip() or 1})"
            self.shell.variables[name] = [self.shell.arithmetic(formula)]
            return True
        value = self.shell.arithmetic(source)
        return None if UNKNOWN.search(value) else value != "0"

    def assign(self, word: str) -> None:
        if not (found := ASSIGNMENT.fullmatch(word)):
            return
        name, index, is_added, source = found.groups()
        old = self.shell.variables.get(name, [])
        if source.startswith("(") and source.endswith(")"):
            elements = [token.text for token in tokenize(source[1:-1]) if token.is_word]
            new = (old if is_added else []) + self.shell.words(elements)
        elif index is not None and index != str(len(old)):
            new = [f"$({name}[])"]
        elif index is not None:
            new = [*old, self.shell.text(source)]
        else:
            new = ["".join(old[:1] if is_added else []) + self.shell.text(source), *old[1:]]
        self.shell.charge(sum(map(len, new)) + len(new))
        self.shell.variables[name] = new
        self.inputs.setdefault(name, set()).update(self.shell.read)
        if new and not re.fullmatch("[A-Z]+(_[A-Z]+)+", new[0]):  # TO_BE_FILLED may also stand for a path.
            remember({name: new[0]})

    def call(self, words: list[str], command: syntax.Simple) -> bool | None:
        name, *arguments = words or [":"]
        match name:
            case ":" | "true" | "false" | "cd":
                return name != "false"
            case "return" | "break" | "continue" if not self.is_exhaustive:
                raise Jump(name)
            case "exit":  # The script is followed further, since a user would have given what it asks for.
                self.exits += [(command.line, self.tested)] if self.tested and not self.calls else []
            case "shift":
                del self.shell.arguments[: 2 if arguments == ["2"] else 1]
            case "unset":
                self.shell.variables = {key: v for key, v in self.shell.variables.items() if key not in arguments}
            case "read" | "mapfile" | "readarray":
                self.shell.variables |= {each: [f"$({name})"] for each in arguments if each.isidentifier()}
            case "let":
                return all(self.arithmetic(each) for each in arguments)
            case "source" | "." if arguments and not re.search(r"activate$|conda\.sh$|rc$", arguments[0]):
                self.assumptions.append(
                    f"Line {command.line} reads {arguments[0]}, whose variables are not known here."
                )
            case "eval":
                return self.run(self.nested(" ".join(arguments), command.line))
            case _ if name in self.functions:
                outer, self.shell.arguments = self.shell.arguments, arguments
                with suppress(Jump):
                    self.run(self.functions[name])
                self.shell.arguments = outer
            case _ if name not in PRINTING or command.documents:
                self.external(words, command)
        return None

    def external(self, words: list[str], command: syntax.Simple) -> None:
        """Record a wanted command. One may also be inside an argument or a here-document, as with `bash -c`."""
        self.tested = set()
        if any(map(self.is_wanted, words)):
            self.calls.append(ShellCall(words, command.line))
            if len(self.calls) == 1:
                self.report_doubts()
            return
        for text in [*words, *map(self.shell.text, command.documents)]:
            if len(parts := text.split()) > 1 and any(self.is_wanted(part.strip("'\"")) for part in parts):
                self.run(self.nested(text, command.line))

    def nested(self, text: str, line: int) -> Chain:
        self.shell.charge(len(text) + line)
        return parse("\n" * (line - 1) + text)

    def report_doubts(self) -> None:
        """State each undecided condition that sets a variable on which the current command depends."""
        used, waiting = set[str](), set(self.shell.read)
        while waiting:
            used |= waiting
            waiting = {each for name in waiting for each in self.inputs.get(name, ())} - used
        for name in sorted(used & self.undecided.keys()):
            self.assumptions.append(
                f"{name} depends on a condition at line {self.undecided[name]}, which only a run could decide."
            )


def assigned_in(command: Command, charge: Callable[[int], None]) -> Iterator[str]:
    """Yield the variables that a command may set."""
    charge(10)
    match command:
        case syntax.Simple(words):
            yield from (found[1] for word in words if (found := ASSIGNMENT.fullmatch(word)))
        case Chain(parts) | syntax.If(parts) | syntax.CaseCommand(_, parts):
            for _, part in parts:
                yield from assigned_in(part, charge)
        case syntax.For(body=body) | syntax.While(body=body):
            yield from assigned_in(body, charge)


def trace_script(text: str, variables: Mapping[str, str], is_wanted: Callable[[str], bool]) -> Trace:
    """Find the commands that have a wanted argument. If the script would reach none, look in every branch."""
    script = parse(text)
    for is_exhaustive in (False, True):
        given = {name: [value] for name, value in (KNOWN_VARIABLES | dict(variables)).items()}
        arguments = [
            given.pop(str(number))[0]
            for number in range(1, 10)
            if all(str(n) in variables for n in range(1, number + 1))
        ]
        trace = Trace(is_wanted, is_exhaustive, Expander(given, arguments))
        with suppress(Jump):
            trace.run(script)
        if is_exhaustive and not trace.calls:
            for body in list(trace.functions.values()):
                trace.run(body)
        if trace.calls:
            break
    if trace.is_exhaustive:
        trace.assumptions.append("Without arguments the script would not reach verl, so every branch was followed.")
    return trace
