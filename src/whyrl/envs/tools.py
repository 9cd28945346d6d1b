"""A toolbox describes plain functions to the model as tools, and calls them without ever raising or hanging."""

import asyncio
import inspect
import json
import re
import threading
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from whyrl.envs.environment import Environment, Unscored
from whyrl.envs.fields import as_text
from whyrl.envs.transcript import Call
from whyrl.errors import InputError
from whyrl.files.masking import mask

Schema = dict[str, Any]  # Chat templates take {"type": "function", "function": {...}}.

SECTION = re.compile(r"^(?:Args|Arguments|Returns|Raises):\s*$", re.MULTILINE)
LIST_HINT = "Return a list of functions, without calling them: `[self.add, self.pay]`."


@dataclass(frozen=True)
class ToolSignature:
    schema: Schema
    arguments: type[BaseModel]


_signatures: dict[Any, ToolSignature] = {}  # It is keyed by code, as each episode has its own bound methods.


class Toolbox:
    def __init__(self, functions: Sequence[Callable[..., Any]], timeout: float, max_chars: int) -> None:
        if not isinstance(functions, Collection) or isinstance(functions, str | Mapping):
            raise InputError(f"Its `tools` returned a {type(functions).__name__}. {LIST_HINT}")
        self.timeout, self.max_chars = timeout, max_chars
        self.functions = {tool_name(function): function for function in functions}
        if len(self.functions) < len(functions):
            raise InputError("Two tools have the same name. Rename one.")
        self.signatures = {name: cached_signature(function) for name, function in self.functions.items()}
        self.schemas = [each.schema for each in self.signatures.values()]

    def answer(self, call: Call) -> Call:
        """Return the call with its result. Any error is reported to the model, and only `Unscored` is raised."""
        answered = call if call.error else self.run(call)
        return replace(answered, result=truncate_middle(as_text(answered.result), self.max_chars))

    def run(self, call: Call) -> Call:
        if call.name not in self.functions:
            return replace(call, result=f"Error: no such tool. Use {' or '.join(self.functions)}.", error="invalid")
        try:
            checked = self.signatures[call.name].arguments.model_validate(call.arguments)
        except ValidationError as error:
            wrong = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            return replace(call, result=f"Error: {wrong}.", error="invalid")
        fields = type(checked).model_fields  # An omitted argument takes the function's own default, not a copy.
        arguments = {fields[key].alias: getattr(checked, key) for key in checked.model_fields_set}
        result = call_in_background(self.functions[call.name], arguments)
        try:
            failure = result.exception(self.timeout)
        except TimeoutError:
            return replace(call, result=f"Error: no result after {self.timeout:g} seconds.", error="timeout")
        if isinstance(failure, Unscored):
            raise failure
        if failure:
            kind: Any = "timeout" if isinstance(failure, TimeoutError) else "failed"
            return replace(call, result=self.describe_failure(failure), error=kind)
        return replace(call, result=result.result())

    def describe_failure(self, failure: BaseException) -> str:
        return f"Error: {type(failure).__name__}: {mask(str(failure))}"


def call_in_background(function: Callable[..., Any], arguments: dict[Any, Any]) -> Future[str]:
    """Call a tool on a daemon thread. Python cannot stop a thread, but an abandoned one does not delay the exit."""
    result: Future[str] = Future()

    def work() -> None:
        try:
            value = function(**arguments)
            value = asyncio.run(value) if inspect.iscoroutine(value) else value
            result.set_result(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, name="whyrl-tool", daemon=True).start()
    return result


def truncate_middle(text: str, limit: int) -> str:
    """Cut out the middle of a long text. A command's first lines say what ran, and its last lines how that went."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[limit // 2 - limit :]}"


def tool_name(function: Callable[..., Any]) -> str:
    if not callable(function):
        raise InputError(f"Its `tools` has {function!r:.60} in its list. {LIST_HINT}")
    if not (name := getattr(function, "__name__", "")).isidentifier():
        raise InputError(f"The tool {function!r:.60} has no name. Write it with `def`.")
    if inspect.ismethod(function) and isinstance(function.__self__, Environment) and name in vars(Environment):
        raise InputError(f"The tool `{name}` has the name of a method that whyrl itself calls. Rename it.")
    return name


def cached_signature(function: Callable[..., Any]) -> ToolSignature:
    code = getattr(inspect.unwrap(function), "__code__", function)
    key = code, function.__name__, function.__doc__, str(inspect.signature(function))  # Closures' defaults vary.
    if key not in _signatures:
        try:
            _signatures[key] = read_signature(function)
        except InputError:
            raise
        except (TypeError, ValueError, NameError, RuntimeError) as error:
            reason = re.split(r"\.\s|\n", str(error))[0]  # pydantic's further advice does not apply here.
            raise InputError(
                f"The tool `{function.__name__}` has arguments that JSON cannot carry: {reason}. "
                "Use text, numbers, lists, dicts or data classes."
            ) from None
    return _signatures[key]


def read_signature(function: Callable[..., Any]) -> ToolSignature:
    """Build a tool's schema from its annotations and from the Google-style `Args:` section of its docstring."""
    summary, *sections = SECTION.split(inspect.getdoc(function) or "")
    described = dict(re.findall(r"^\s+(\w+)(?: \(.*?\))?: (.+)$", "".join(sections), re.MULTILINE))
    hints = typing.get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"`{parameter}` cannot be passed by name")
        if name not in hints:  # If it were taken for text, 3 + 4 would be "34".
            fix = f"List it as `self.{function.__name__}`" if name == "self" else f"Write `{name}: str`, or its type"
            raise InputError(f"The tool `{function.__name__}` has an argument `{name}` with no annotation. {fix}.")
        default = ... if parameter.default is parameter.empty else parameter.default
        # An alias is used, since a tool's argument may be called `json` or `schema`, like pydantic's own methods.
        fields[f"tool_{name}"] = hints[name], Field(default, alias=name, description=described.get(name))
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)
    model = create_model(function.__name__, __config__=config, **fields)
    parameters: Schema = {"type": "object", "properties": {}, "required": []} | model.model_json_schema()
    for table in (parameters, *parameters["properties"].values()):
        table.pop("title", None)
    del parameters["additionalProperties"]
    description = {"name": function.__name__, "description": " ".join(summary.split()), "parameters": parameters}
    return ToolSignature({"type": "function", "function": description}, model)
