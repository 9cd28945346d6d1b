"""A YAML or JSON config is read as plain values, within limits on its size and its depth."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from whyrl.errors import InputError

MAX_DEPTH = 20
MAX_VALUES = 20_000  # verl's whole config has about a thousand
MAX_CHARACTERS = 2_000_000  # with each alias written out
HINTS = {  # for text that does not parse
    r"^```": " Remove the Markdown fence.",
    r"^[ \w-]*:?\xa0": " It has a no-break space. Retype its spaces.",
    r"^[ \t]*//": " JSON has no comments. Remove the lines that begin with //.",
}


class PlainLoader(yaml.SafeLoader):
    """Python's tags run nothing: a tagged value is read as the text, list or mapping that it is written as."""

    def construct_plain(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        return self.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value


for tag in (None, *(f"tag:yaml.org,2002:{name}" for name in ("timestamp", "binary", "set", "pairs", "omap"))):
    PlainLoader.add_constructor(tag, PlainLoader.construct_plain)


def parse_document(text: str, source: str) -> tuple[dict[str, Any], list[str]]:
    """Return the settings of a document, and the keys that it gives twice. The last value counts, as in TRL."""
    if text.lstrip().startswith("{"):  # YAML reads JSON too, but for its tabs and its surrogate pairs.
        pairs = r"(?i)(?<!\\)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}"
        text = re.sub(pairs, lambda pair: json.loads(f'"{pair[0]}"'), text.replace("\t", " "))
    try:
        nodes = [node for node in yaml.compose_all(text, PlainLoader) if node.value]
        if len(nodes) != 1 or not isinstance(nodes[0], yaml.MappingNode):
            raise InputError(f"{source}: a config is one mapping of settings, as in `learning_rate: 1.0e-6`.")
        repeated = list(_check(nodes[0], source))
        document = PlainLoader("").construct_document(nodes[0])
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = next((hint for pattern, hint in HINTS.items() if re.search(pattern, text, re.MULTILINE)), "")
        raise InputError(f"{source}: not valid YAML or JSON: {line}{error.problem}.{hint}") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, LookupError) as error:  # An explicit tag may not fit its value.
        raise InputError(f"{source}: not valid YAML or JSON: {str(error).splitlines()[0][:200]}.") from None
    except RecursionError:
        raise InputError(f"{source}: values are nested more than {MAX_DEPTH} deep.") from None
    # W&B stores each setting under a key named `value`.
    unwrapped = {key: v["value"] if isinstance(v, dict) and "value" in v else v for key, v in document.items()}
    return {str(key): value for key, value in unwrapped.items()}, repeated


def _check(root: yaml.Node, source: str) -> Iterator[str]:
    """Yield the repeated keys, and refuse a document that is too large or too deep once its aliases are followed."""
    waiting, values, characters = [(root, 0)], 0, 0
    while waiting:
        node, depth = waiting.pop()
        values, characters = values + 1, characters + len(node.value)
        if depth > MAX_DEPTH:
            raise InputError(f"{source}: values are nested more than {MAX_DEPTH} deep.")
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            raise InputError(f"{source}: a config has at most {MAX_VALUES:,} values, with its aliases written out.")
        if isinstance(node, yaml.SequenceNode):
            waiting += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            waiting += [(child, depth + 1) for pair in node.value for child in pair]
            keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            yield from (key for key, count in keys.items() if count > 1 and key != "<<")


def dotted(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value under its dotted name."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
