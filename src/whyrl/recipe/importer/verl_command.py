"""verl's command is found in a shell script, and its arguments are read as Hydra reads overrides."""

import re
from collections.abc import Mapping
from typing import Any

from whyrl.errors import InputError
from whyrl.recipe.importer.documents import MAX_DEPTH, dotted
from whyrl.recipe.importer.shell.expansion import UNSET
from whyrl.recipe.importer.shell.syntax import ScriptError
from whyrl.recipe.importer.shell.trace import ShellCall, trace_script
from whyrl.recipe.importer.translation import UNRESOLVED, Translation, as_number
from whyrl.recipe.importer.verl_settings import VERL

OVERRIDE = re.compile(r"(\+{0,2}|~)([A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)
SECTION_OVERRIDE = re.compile(r"\+{0,2}(actor_rollout_ref|algorithm|data|trainer)\.[\w.]+=")
ENTRY = re.compile(r"(?:.*[./])?(\w*main_(?:ppo|dapo)\w*)(?:\.py)?")
OTHER_PROGRAM = re.compile(r"[\w./]*(?:sft_trainer\w*|main_generation\w*|main_eval)(?:\.py)?")
VALUE_TOKEN = re.compile(
    r"""\s*('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\[\]{},]|(?:\$\{[^{}]*\}|\$\([^()]*\)|[^\[\]{},])+)"""
)
DICT_KEY = re.compile(r"""(?<=[{,])\s*(['"]?)([\w.-]+)\1\s*:""")
WORDS = {"true": True, "false": False, "null": None}


def read_command(text: str, source: str, variables: Mapping[str, str]) -> tuple[Translation, str]:
    """Return a translation that holds the command's settings, and the name of the program that it starts."""
    try:
        trace = trace_script(text, variables, lambda word: bool(SECTION_OVERRIDE.match(word) or ENTRY.fullmatch(word)))
    except ScriptError as error:
        raise InputError(f"{source}: the script cannot be read: {error}.") from None
    except RecursionError:
        raise InputError(f"{source}: the script cannot be read: it is nested too deeply.") from None
    calls = [call for call in trace.calls if not any(map(OTHER_PROGRAM.fullmatch, call.words))]
    # A line that begins with an override has lost the backslash before it, or the file holds only overrides.
    strays = [call for call in calls if OVERRIDE.fullmatch(call.words[0])]
    commands = [call for call in calls if call not in strays and any(map(OVERRIDE.fullmatch, call.words))]
    commands = commands or [call for call in calls if call not in strays and "--config" in " ".join(call.words)]
    if not commands and strays:
        commands, strays = [ShellCall([word for call in strays for word in call.words], strays[0].line)], []
    if not commands:
        raise InputError(
            f"{source}: no command in it starts verl's RL trainer with settings, as `verl.trainer.main_ppo` does."
        )

    words = commands[0].words
    entry = next((index for index, word in enumerate(words) if ENTRY.fullmatch(word)), None)
    start = next(i for i, word in enumerate(words) if SECTION_OVERRIDE.match(word)) if entry is None else entry + 1
    program = re.sub(r"(?:.*[./])?(\w+?)(?:\.py)?$", r"\1", words[start - 1]) if start else "main_ppo"
    given, others = _settings(words[start:])
    t = Translation(VERL, source, given, assumptions=trace.assumptions)
    if others:
        t.to_do.append(
            f"The command also has {' '.join(others)}, which may hold more settings. For all of them, import the YAML "
            "that verl prints when `--cfg job --resolve` is added to the command."
        )
    for call in strays:
        t.to_do.append(
            f"Line {call.line} is not part of the command, since a backslash is missing or a comment comes first."
        )
        lost = {name: value for name, value in _settings(call.words)[0].items() if name not in t.given}
        t.given |= lost
        t.left_out |= dict.fromkeys(lost, "These are in the script, but the shell would not pass them to verl")
    if len(commands) > 1:
        t.assumptions.append(
            f"The script starts verl {len(commands)} times. This is the first, at line {commands[0].line}."
        )
    for line, names in [] if trace.is_exhaustive else trace.exits[:10]:
        t.to_do.append(f"The script would stop at line {line}, after it tests {', '.join(sorted(names))}. Add --var.")
    return t, program


def report_unset_variables(t: Translation) -> None:
    """Name the variables that the script never sets, if the recipe depends on them."""
    names = [name for names in t.origins.values() for name in names]
    names += [name for name, reason in t.left_out.items() if reason == UNRESOLVED]
    if unset := sorted({found[2:-1] for name in names for found in UNSET.findall(str(t.given[name]))}):
        t.to_do.insert(0, f"The script does not set {', '.join(unset)}. To give a value, add --var {unset[0]}=VALUE.")


def _settings(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the overrides by name, and the other arguments. A later override replaces an earlier one."""
    given: dict[str, Any] = {}
    others = []
    for argument in filter(str.strip, arguments):
        if (found := OVERRIDE.fullmatch(argument.strip())) and found[1] != "~":
            given |= dotted({found[2]: parse_value(found[3])})
        else:
            others.append(argument)
    return given, others


def parse_value(text: str) -> Any:
    """Return the number, truth value, null, list or dict that an override spells, or else its text."""
    text = text.strip()
    if not text.startswith(("[", "{")):
        return _scalar(text)
    stack: list[list[Any]] = [[]]
    for token in VALUE_TOKEN.findall(DICT_KEY.sub(r"\2,", text) if text[0] == "{" else text):
        if token in "[{" and len(stack) <= MAX_DEPTH:
            stack.append([token])
        elif token in "]}" and len(stack) > 1:
            opener, *items = stack.pop()
            stack[-1].append(items if opener == "[" else dict(zip(map(str, items[::2]), items[1::2], strict=False)))
        elif token in "[]{}":
            return text
        elif token.strip() not in ("", ","):
            stack[-1].append(_scalar(token.strip()))
    return stack[0][0] if len(stack) == len(stack[0]) == 1 else text


def _scalar(text: str) -> Any:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].replace("\\" + text[0], text[0])
    if (number := as_number(text)) is not None:
        return int(number) if re.fullmatch(r"[-+]?[\d_]+", text) else number
    return WORDS.get(text.lower(), text)
