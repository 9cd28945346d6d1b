"""This module parses a hidden test file, and rewrites it for the control run. The file is never executed here."""

import ast
import re
from collections.abc import Iterable, Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
OPERATORS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
OPERATORS |= {ast.In: "in", ast.NotIn: "not in"}
# An assertion's name tells which operator it rests on.
ASSERTIONS = {"almost|close": "sub", "less|greater": "lt", "equal": "eq", "assert_?(not_?)?in$": "in"}
CONDITIONS = ("assertTrue", "assertFalse", "all", "any", "bool")
# A test that sets its own process up in these ways would pass or fail by chance if the code ran in another.
PROCESS_STATE = re.compile(
    r"mock|(?<![a-z])patch|monkeypatch|seed|environ|chdir|freeze|thread|signal|te?mp_?(path|dir|file)|temporary|mk[ds]temp",
    re.IGNORECASE,
)


class TestSource:
    __test__ = False

    def __init__(self, text: bytes, tests: Iterable[str]) -> None:
        """Raise SyntaxError or ValueError if whyrl's own Python cannot parse the text."""
        self.tree = ast.parse(text)
        by_name: dict[str, list[str]] = {}
        for test in tests:
            for name in {test, function_name(test)}:
                by_name.setdefault(name, []).append(test)
        self.tests = {
            function: by_name.get(function.name, []) + by_name.get(docstring_summary(function), [])
            for function in functions(self.tree)
        }

    def defined_tests(self) -> set[str]:
        """Return those of the task's tests that this file defines."""
        return {test for tests in self.tests.values() for test in tests}

    def process_bound_tests(self) -> set[str]:
        found = [function for function in self.tests if PROCESS_STATE.search(ast.unparse(function))]
        if any(not function.name.startswith("test") for function in found):  # A fixture may serve any of the tests.
            return self.defined_tests()
        return {test for function in found for test in self.tests[function]}

    def called_for_effect(self) -> set[str]:
        """Return the names of the functions that the file calls without using their results."""
        calls = [node.value for node in ast.walk(self.tree) if isinstance(node, ast.Expr)]
        return {called_name(call) for call in calls if isinstance(call, ast.Call)} - {""}

    def as_control(self) -> str:
        """Return the source with each listed test failing at its end and each comparison examined. The tree changes."""
        ComparisonRewriter().visit(self.tree)
        for function, tests in self.tests.items():
            start = int(ast.get_docstring(function) is not None)
            if tests:
                body = function.body[start:] or [ast.Pass()]
                function.body[start:] = [ast.With([ast.withitem(control_call("PlantedFailure"))], body)]
        return ast.unparse(ast.fix_missing_locations(self.tree))


def assertion_helpers(text: bytes) -> set[str]:
    """Return the names of a module's functions that end in an assertion."""
    try:
        defined = [node for node in ast.parse(text).body if isinstance(node, Function)]
    except (SyntaxError, ValueError, RecursionError):
        return set()
    return {function.name for function in defined if any(map(is_assertion, ast.walk(function.body[-1])))}


def is_assertion(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return called_name(node).lower().startswith("assert")
    return isinstance(node, ast.Assert)


def called_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def function_name(test: str) -> str:
    return re.split(r"::|\.", re.split(r"\[| \(", test)[0])[-1]


def docstring_summary(function: Function) -> str:
    return (ast.get_docstring(function) or "").partition("\n")[0].strip()


def functions(node: ast.AST) -> Iterator[Function]:
    """Yield the functions of a module and of its classes, but not those nested in other functions."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function):
            yield child
        elif not isinstance(child, ast.expr):
            yield from functions(child)


def control_call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.parse(f"__import__('_whyrl').control.{name}", mode="eval").body, list(arguments), [])


class ComparisonRewriter(ast.NodeTransformer):
    """This rewrites only comparisons used as conditions, since elsewhere `==` may build an array or a query."""

    def visit_Assert(self, node: ast.Assert | ast.If) -> ast.AST:
        self.generic_visit(node)
        node.test = rewrite_condition(node.test)
        return node

    visit_If = visit_Assert

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = called_name(node)
        kinds = [kind for pattern, kind in ASSERTIONS.items() if re.search(pattern, name, re.IGNORECASE)]
        if name in CONDITIONS and node.args:
            node.args[0] = rewrite_condition(node.args[0])
        elif name == "abs" and node.args and isinstance(inner := node.args[0], ast.BinOp):
            if isinstance(inner.op, ast.Sub):
                node.args[0] = control_call("compare", ast.Constant("sub"), inner.left, inner.right)
        elif name.startswith("assert") and kinds and len(two := node.args[:2]) == 2:  # noqa: SIM102
            if not any(isinstance(each, ast.Starred) for each in two):
                node.args[:2] = [ast.Starred(control_call("pair", ast.Constant(kinds[0]), *two))]
        return node


def rewrite_condition(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.BoolOp):
        node.values = list(map(rewrite_condition, node.values))
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        node.operand = rewrite_condition(node.operand)
    elif isinstance(node, ast.GeneratorExp | ast.ListComp):
        node.elt = rewrite_condition(node.elt)
    elif isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in OPERATORS:
        return control_call("compare", ast.Constant(OPERATORS[type(node.ops[0])]), node.left, node.comparators[0])
    return node
