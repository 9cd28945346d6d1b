"""The reader of shell scripts against Bash itself, on scripts that are written here, and on hostile ones."""

import shutil
import subprocess

import pytest

from whyrl.recipe.importer.shell.syntax import ScriptError
from whyrl.recipe.importer.shell.trace import trace_script

SCRIPTS = [
    r"""a=1; b="x  y"; run $a "$b" $b '$a' "\$a" \$a a\ b "" ''$a "a\b" $'t\tab' a#b # comment""",
    'run a \\\n  b\\\nc "d\\\ne" 2>&1 | cat > /dev/null',
    """T=${T:-["/a b"]}; E=; run "$T" ${U:-"c d"} ${U:-e f} "${E:-g}" "${E-h}" ${T:+i} ${U:+j} ${V:=k} ${U:-$V}""",
    """run l=['a','b'] "m=['$((1))', \\"x\\"]" +n={a:1} "${U:-'q'}" """,
    "n=1024; m='n / 4'; run $((n * (2 + 1))) $(($n/3)) $((-7 / 2)) $((-7 % 3)) $((2**5)) $(((n+1)*2)) $((n > 2))",
    "n=6; ((n += 2)); let k=n*2; run $n $k $(expr $n \\* 3) `expr $n - 1` $(echo a b) $(basename a/b.c) $(dirname a/b)",
    """A=(a "b c"  # note, it's a comment
       d=$((1 + 1)) ); A+=(e); B=(); run "${A[@]}" "x${A[*]}" ${A[1]} ${#A[@]} $A "${B[@]}" "${A[@]:1:2}" ${A[-1]}""",
    "p=org/Model-7B.tar.gz; run ${p##*/} ${p#*/} ${p%.*} ${p%%.*} ${p/o/0} ${p//./_} ${p,,} ${p^^} ${p:4:5} ${#p}",
    's=a; s+=" b"; export t=$s u=2; readonly v=3; unset u; X=9 run "$t" ${u:-none} $v ${X:-no}',
    """m=b; if [ "$m" = a ]; then x=1; elif [[ $m == b* && -z ${U:-} ]]; then x=2; else x=3; fi
       [ -n "$U" ] && y=1 || y=2; test 3 -gt 2 && z=1; if ! [ $x -eq 2 ]; then z=5; fi; run $x $y $z""",
    "m=fsdp2; case $m in\n megatron) x=1;;\n (fsdp|fsdp2) x=2 ;;\n *) x=3\n esac; run $x",
    'x=1; while [[ $# -gt 0 ]]; do case $1 in --x) x=$2; shift 2;; *) break;; esac; done; run $x "$@" "${@:1}" ${1:-d}',
    'f() { local a=$1; shift; run $a "$@"; return; run no; }\nfunction g { f 1 "2 3"; }\ng',
    'o=""; for i in 1 2 3; do [ $i = 2 ] && continue; o="$o k$i"; done; (o=lost); { run $o; }',
    'cat <<EOF >/dev/null\nit\'s (not code\nEOF\nc="run a=\'b c\' \\\n d"; eval "$c"',
]


def words(script, **variables):
    return trace_script(script, variables, lambda word: word == "run").calls[0].words[1:]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs Bash")
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_command_gets_the_words_that_bash_gives_it(script):
    prelude = "set -f; exec 3>&1; run() { printf '%s\\0' \"$@\" >&3; }\n"
    printed = subprocess.run([shutil.which("bash"), "-c", prelude + script], env={}, capture_output=True, text=True)
    assert words(script) == printed.stdout.split("\0")[:-1] != []


def test_nothing_is_run_and_the_environment_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setenv("SIZE", "7")
    script = (
        f"touch {tmp_path}/a; x=$(touch {tmp_path}/b); echo > {tmp_path}/c; run $x `nproc` $SIZE $((SIZE * 2)) $HOME/d"
    )
    assert words(script) == ["$(touch)", "$(nproc)", "${SIZE}", "$(SIZE)", "~/d"]
    assert not list(tmp_path.iterdir())


def test_a_variable_or_an_argument_can_be_given():
    assert words("m=$1; run ${N:-2} ${m:-none} ${2:-none}", **{"N": "4", "1": "org/model"}) == [
        "4",
        "org/model",
        "none",
    ]
    assert words("m=$1; run ${m:-none}") == ["none"]


@pytest.mark.parametrize(
    "script",
    [
        'srun bash -c "cd x; run a=1"',
        "sbatch <<EOF\nrun a=$((1))\nEOF",
        "case $1 in go) run a=1;; esac",
        "f() { run a=1; }",
    ],
)
def test_a_command_is_found_inside_an_argument_a_document_or_a_branch_that_is_not_taken(script):
    assert words(script) == ["a=1"]


def test_a_condition_that_cannot_be_decided_is_reported_if_the_command_depends_on_it():
    script = "n=1; k=1\nif [ -d /x ]; then n=2; k=2; fi\nm=$((n * 2)); run $m"
    trace = trace_script(script, {}, lambda word: word == "run")
    assert trace.calls[0].words == ["run", "2"]
    assert trace.assumptions == ["n depends on a condition at line 2, which only a run could decide."]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('x=1\nrun "a', 'line 2: this " is never closed'),
        ("if true; then\nrun", "`fi` is missing"),
        ("a=xx\n" + "a=$a$a\n" * 40, "expands to more than"),
        ("f() { f; }; f", "call each other too deeply"),
        ("run " + "$(" * 100, "nested more than"),
        ("{ " * 100, "nested more than"),
        ("c='eval $c'; eval $c", "too deeply"),
    ],
)
def test_a_broken_or_endless_script_is_refused(script, message):
    with pytest.raises(ScriptError, match=message):
        words(script)
