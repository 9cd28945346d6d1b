"""This module works out how SWE-bench or SWE-Gym would run a task's tests, in a form that the harness can run.

Upstream's own command cannot be used as it is, because its result is a printed log, which a patch can forge.
"""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from whyrl.envs.swe.eval_script import EvalScript, parse_eval_script
from whyrl.envs.swe.tasks import SweTask, touched_files

RUNNERS = {"pytest": "pytest", "py.test": "pytest", "unittest": "unittest", "runtests.py": "django"}
FRAMEWORK_OF_REPO = {"django/django": "django", "sympy/sympy": "sympy"}
FRAMEWORK_OF_PARSER = {"parse_log_django": "django", "parse_log_sympy": "sympy"}
DEFAULT_OPTIONS = {"django": ["--verbosity", "2", "--settings=test_sqlite"], "sympy": ["-C", "--verbose"]}
# The harness keeps every test in its own process, so it leaves out the options that would start others.
WORKER_OPTIONS = re.compile(r"(-n|--numprocesses|--dist|--parallel)(?P<value>=.*|\d+|auto|logical)?")
OLD_DJANGO = re.compile(r"1\.([7-9]|1\d)|[23]\.\d")  # These releases run on Pythons that take ASCII as the default.
MYPY_CASE = re.compile(r"\[case (\w+)")
MAX_KEYWORDS = 200  # pytest parses `-k` recursively.


@dataclass(frozen=True)
class TestCommand:
    __test__ = False

    framework: str  # This is pytest, unittest, django or sympy.
    files: list[str]  # These may hold the tests. The runner skips those that do not exist.
    options: list[str]
    exports: str  # This shell code sets the variables, and goes before the command.


def command_of(task: SweTask) -> TestCommand:
    """Follow the row's `eval_script` if it starts a known runner, and otherwise upstream's rule for the repository."""
    script = parse_eval_script(task.eval_script)
    if script and (runner := find_runner(script)):
        framework, arguments = runner
        options, variables = options_among(arguments, task), script.variables
    else:
        framework = infer_framework(task)
        options, variables = default_options(task, framework), default_variables(task, framework)
    exports = "".join(export(name, value) for name, value in variables)
    return TestCommand(framework, find_test_files(task, framework), options, exports)


def find_runner(script: EvalScript) -> tuple[str, list[str]] | None:
    """Return the framework that the script's command starts, and the arguments that it passes on."""
    words = script.command
    if re.fullmatch(r"python[\d.]*", PurePosixPath(words[0]).name) and len(words) > 1:
        words = words[words.index("-m") + 1 :] if "-m" in words[:-1][:6] and words[1][:1] == "-" else words[1:]
    program, *arguments = words
    if PurePosixPath(program).name == "tox":  # Sphinx's tox.ini gives pytest whatever follows `--`.
        return ("pytest", arguments[arguments.index("--") + 1 :]) if "--" in arguments else None
    framework = "sympy" if program.endswith("bin/test") else RUNNERS.get(PurePosixPath(program).name)
    return (framework, arguments) if framework and arguments[:1] != ["discover"] else None


def options_among(arguments: list[str], task: SweTask) -> list[str]:
    """Return the arguments without those that ask for workers or name the test files, which the runner adds itself."""
    paths = {*touched_files(task.test_patch), *(test.split("::")[0] for test in task.tests)}
    modules = {path.removesuffix(".py").replace("/", ".") for path in paths if path.endswith(".py")}
    named = paths | modules | {module.removeprefix("tests.") for module in modules}
    options: list[str] = []
    words = iter(arguments)
    for word in words:
        if workers := WORKER_OPTIONS.fullmatch(word):
            if not workers["value"]:
                next(words, None)
        elif word not in named or options[-1:] == ["-k"]:
            options.append(word)
    return options


def infer_framework(task: SweTask) -> str:
    if any("::" in test for test in task.fail_to_pass):
        return "pytest"
    return FRAMEWORK_OF_PARSER.get(task.log_parser) or FRAMEWORK_OF_REPO.get(task.repo, "unittest")


def default_options(task: SweTask, framework: str) -> list[str]:
    if framework == "pytest" and task.repo == "python/mypy":
        return select_mypy_cases(task)
    return DEFAULT_OPTIONS.get(framework, [])


def select_mypy_cases(task: SweTask) -> list[str]:
    """Select the cases that the test patch shows, and any other listed test. One file collects thousands of cases."""
    cases = MYPY_CASE.findall(task.test_patch)
    others = [test for test in task.tests if not any(case in test for case in cases)]
    keywords = dict.fromkeys([*cases, *(re.split(r"\W", test.split("[")[0].split("::")[-1])[0] for test in others)])
    return ["-k", " or ".join(keywords)] if all(keywords) and len(keywords) <= MAX_KEYWORDS else []


def default_variables(task: SweTask, framework: str) -> list[tuple[str, str]]:
    if framework == "sympy":
        return [("PYTHONWARNINGS", "ignore::UserWarning,ignore::SyntaxWarning")]
    if framework == "django" and OLD_DJANGO.fullmatch(task.version):
        locale = [("LANG", "en_US.UTF-8"), ("LC_ALL", "en_US.UTF-8"), ("LANGUAGE", "en_US:en")]
        return locale if task.version.startswith("3") else [*locale, ("PYTHONIOENCODING", "utf8")]
    return [("PYTHONPATH", '"${PYTHONPATH:-}:$PWD"')] if task.repo == "conan-io/conan" else []


def export(name: str, value: str) -> str:
    """Return the shell code that sets a variable to `value`, which is a word of shell code too."""
    code = f"export {name}={value}; "
    if name == "LANG" or name.startswith("LC_"):
        # Only root could generate a missing locale, and with one an old Python would fall back to ASCII.
        has_locale = f'[ "$(env LC_ALL={value} locale charmap 2>/dev/null)" = UTF-8 ]'
        return f"{has_locale} && {code}"
    return code


def find_test_files(task: SweTask, framework: str) -> list[str]:
    if framework == "pytest":
        return sorted({test.split("::")[0] for test in task.tests if "::" in test})
    if framework == "unittest":
        return possible_files(task.tests)
    touched = [path for path in touched_files(task.test_patch) if path.endswith(".py")]
    if framework == "django" and not touched:  # Upstream would run the whole suite after a patch of data files.
        return [f"tests/{path}" for path in possible_files(task.tests)]
    return touched


def possible_files(tests: tuple[str, ...]) -> list[str]:
    """Return each file that a name could mean. `test_x (package.module.Class)` does not say where the module ends."""
    dotted = [test.rpartition("(")[2].rstrip(")").split(".") for test in tests]
    return sorted({"/".join(parts[:end]) + ".py" for parts in dotted for end in range(1, len(parts))})
