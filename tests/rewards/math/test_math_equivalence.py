"""Which boxed answers equal which references, by kind. A row is (reference, matches, non-matches)."""

from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whyrl.rewards import check_math
from whyrl.rewards.math.compare import AnswerComparer

COLUMN = r"\begin{pmatrix} 2 \\ -\frac{1}{4} \end{pmatrix}"
SENTENCE = "This follows from the lemma that was proved in part 2 above."
KINDS = {
    "integers": ("71", ["071", "+71", "71.0", "71.", "(71)", r"\{71\}", "７１"], ["-71", "7 1", "710", "71.5", "7, 1"]),
    "zero": ("0", ["-0", "0.00"], ["0.0000001", "10^{-30}", r"\emptyset"]),
    "long integers": ("123456789012345678901", ["123,456,789,012,345,678,901"], ["123456789012345678900"]),
    "fonts": ("305", [r"\text{305}", r"\mathbf{305}", r"\textbf{\text{305}}", "**305**", r"\boxed{305}"], []),
    "minus signs": ("-6", ["−6", "–6", "- 6", r"-\$6", r"\$-6"], ["6", r"\pm 6"]),
    "thousands": ("2,450,000", ["2450000", r"2,\!450,\!000", "2{,}450{,}000", r"2\,450\,000", "2 450 000"], ["2.45"]),
    "scales": ("2450000", ["2.45 million", r"2.45 \times 10^6", "2.45e6", "24,50,000"], ["2450000 million"]),
    "small scientific": ("3.1e-9", [r"3.1\cdot10^{-9}", "3.1 × 10⁻⁹", "0.0000000031"], [r"3.1\times10^{-10}", "0"]),
    "decimal commas": ("7.25", ["7,25", "7{,}25", "7.250"], ["725", "7, 25"]),
    "currency": (r"\$18.50", ["18.5", "€18.50", r"18.5 \text{ dollars}"], ["18", r"18.5 \text{ cents or so}"]),
    "units": (
        "35",
        [r"35 \text{ cm}^2", "35 km/h", "35kg", r"35\,\mathrm{m}", "35 square feet", "35th", "35m²", "35元"],
        [],
    ),
    "not units": ("35", [], ["35x", "35i", r"35\pi", "35!", "35 squared", r"35 \text{ or more}", r"35\text{ (or 36)}"]),
    "other units": (r"9 \text{ cm}", ["9", "9 centimetres"], ["9 km", r"9\text{ inches}"]),
    "degrees": (r"75^\circ", ["75", "75°", r"75^{\circ}", "75 degrees"], ["75 radians", "57°"]),
    "percent reference": (r"62.5\%", ["62.5", "0.625", "5/8", "62.5 percent", r"62.5\text{\%}"], ["0.625%", "6250"]),
    "percent answer": ("0.4", [r"40\%"], [r"0.4\%", "40"]),
    "bare percent": ("40", [r"40\%", "40 pct"], ["0.4"]),
    "grouped fractions": ("1/4", ["1,000/4,000", r"\frac{1,000}{4,000}"], []),
    "fractions": ("3/4", [r"\dfrac34", r"\frac{3}4", r"\frac 3{4}", ".75", "¾", "6/8", "3:4"], ["3", "4/3", "3/0"]),
    "negative fractions": (r"-\frac{2}{7}", [r"\frac{-2}{7}", r"\frac{2}{-7}", "-2/7"], [r"-\frac{-2}{7}"]),
    "mixed numbers": (r"-3\frac{1}{2}", ["-3.5", "-3 1/2", "-3½", r"-\frac{7}{2}"], ["-2.5", "-1.5", "-31/2"]),
    "repeating decimals": ("7/30", [r"0.2\overline{3}"], [r"0.\overline{23}", "0.23"]),
    "roundings": ("2/3", ["0.666667", "0.666666", "0.6666666666666666"], ["0.67", "0.666668", "0.6666600"]),
    "no rounding to a whole": ("5", [], ["4.999999", "5.0000001"]),
    "float noise": ("0.30000000000000004", ["0.3"], ["0.3000001"]),
    "rounded irrationals": (r"\sqrt{3}", ["1.732051", "√3", "sqrt(3)", r"\sqrt3", "3^{1/2}"], ["1.73", "3"]),
    "rounded reference": ("3.14159265", [r"\pi"], ["22/7"]),
    "echoes": ("42", ["12+30=42", "42 = 6 \\times 7"], ["12+30", r"6\times7", "84/2", r"\frac{84}{2}", r"\sqrt{1764}"]),
    "echoed fractions": ("7/12", [], [r"\frac13+\frac14"]),
    "echoed calculus": (r"\frac{\pi}{2}", ["π/2", r"0.5\pi", r"\frac12\pi"], [r"\int_0^{\pi} \frac{1}{2} dx"]),
    "powers": ("4096", ["2^{12}", "2^12", "2**12", "2¹²"], ["212", "2^{11}"]),
    "unevaluated reference": (r"2^{5} \cdot 3", ["96"], ["95"]),
    "tiny values": (r"\frac{1}{70!}", [r"\frac{1}{70 \cdot 69!}"], [r"\frac{1}{71!}", "0"]),
    "tiny irrationals": (r"e^{-80}", [r"\frac{1}{e^{80}}"], [r"e^{-81}", "0"]),
    "nearly equal": (r"\frac{5^{300}+1}{5^{301}}", [], ["1/5"]),
    "radicals": (r"6\sqrt{2}", [r"\sqrt{72}", r"6\sqrt(2)", r"\frac{12}{\sqrt2}", r"6\sqrt{2}\text{ cm}"], ["6"]),
    "nested radicals": (r"1+\sqrt{2}", [r"\sqrt{3+2\sqrt{2}}"], [r"1-\sqrt{2}"]),
    "upright constants": (r"2-\frac{3}{\mathrm{e}}", ["2-3/e", "2-3e^{-1}"], [r"2+\frac{3}{\mathrm{e}}"]),
    "logarithms": (r"3\ln 2", [r"\ln 8", "ln(8)"], [r"\ln 6"]),
    "complex numbers": ("4-3i", ["-3i+4", r"\frac{25}{4+3i}"], ["4+3i", "4"]),
    "algebra": ("(t-2)(t+5)", ["t^2+3t-10", "t**2 + 3*t - 10", "t² + 3t − 10"], ["t^2+3t+10", "x^2+3x-10"]),
    "products of letters": ("2ab", ["2ba", "2 a b"], ["2", "2a"]),
    "roots of a variable": (r"\frac{1}{\sqrt{k}}", [r"\sqrt{1/k}"], [r"\sqrt{k}"]),
    "absolute values": ("|x|", [r"\left|x\right|", r"\sqrt{x^2}"], ["x"]),
    "one variable": ("n", [r"\frac{2n}{2}"], ["N", "m"]),
    "trigonometry": (r"\sin(2x)", [r"2\sin x\cos x"], [r"2\sin x"]),
    "infinity": (r"\infty", ["∞", r"+\infty", "infinity"], [r"-\infty"]),
    "assigned answer": ("15", ["x = 15", "f(3) = 15", "x_1=15", r"x \approx 15"], ["x = 16", "x > 15", r"x \ne 15"]),
    "assigned reference": ("k = 4", ["4", "k=4.0", "4 = k"], ["j = 4", "2k = 8"]),
    "lines": ("3x+6y-2=0", ["2-3x-6y=0", r"y=-\frac{x}{2}+\frac13", "3x+6y=2"], ["3x+y-2=0", "0", "0=0", "x=x"]),
    "functions": ("y = 4x - 1", ["4x-1", "y=-1+4x", "4x - y = 1"], ["y = 4x + 1", "-1"]),
    "conics": (r"\frac{x^2}{9}+\frac{y^2}{4}=1", ["4x^2+9y^2=36"], [r"\frac{x^2}{36}+\frac{y^2}{16}=1", "1"]),
    "solution lists": ("-1, 8", ["8,-1", r"\{8, -1\}", r"x=8 \text{ or } x=-1", "-1 and 8"], ["8", "-1, 8, 9", "8, 8"]),
    "named lists": ("m = 3, 5, 7", ["7, 5, 3"], ["m = 1, 2, 7"]),
    "worded lists": (r"14, 30, \text{ and } 55", ["14, 30, 55"], ["15, 31, and 55"]),
    "plus or minus": (r"2 \pm \sqrt{5}", [r"2-\sqrt5, 2+\sqrt5", "2 ± √5"], [r"2+\sqrt{5}"]),
    "systems": ("a = 2, b = 9", ["b=9, a=2", "(2, 9)", "2, 9", "(a,b)=(2,9)"], ["a=9, b=2", "9, 2", "(9, 2)"]),
    "points": (r"\left(3, \frac{7}{2}\right)", ["(3,3.5)", "3, 7/2", "x=3, y=3.5"], ["(3.5, 3)", "3", "[3, 3.5]"]),
    "points, not thousands": ("(4,200)", ["(4, 200)"], ["4200"]),
    "lists of points": ("(1,2), (3,4)", ["(3, 4), (1, 2)", r"\{(1,2),(3,4)\}"], ["(2,1), (4,3)", "(1,2)"]),
    "named points": ("P = (0, 6)", ["(0,6)"], ["P = (0, 6.5)"]),
    "intervals": ("[-2, 7)", [r"x \in [-2,7)", r"-2 \le x < 7"], ["[-2, 7]", "(-2, 7)", "-2, 7", r"-2 < x < 7"]),
    "inequalities": (r"x \geq 3", ["3 <= x", "x ≥ 3", r"[3, +\infty)"], ["x > 3", r"2x \ge 6", "3", r"y \ge 3"]),
    "unions": (
        r"(-\infty, 1) \cup (4, \infty)",
        [r"(4,\infty)\cup(-\infty,1)", "(-inf, 1) U (4, inf)", r"x<1 \text{ or } x>4"],
        [r"(-\infty, 1] \cup (4, \infty)", r"(4, \infty)", r"x<1 \text{ and } x>4"],
    ),
    "vectors": (COLUMN, [r"\begin{bmatrix}2\\-0.25\\\end{bmatrix}", "(2, -1/4)", f"({COLUMN})"], ["(-1/4, 2)", "2"]),
    "matrices": (
        r"\begin{pmatrix}1&2\\3&4\end{pmatrix}",
        [r"\left[\begin{array}{cc} 1 & 2 \\ 3 & 4.0 \end{array}\right]"],
        [r"\begin{pmatrix}1&3\\2&4\end{pmatrix}", r"\begin{pmatrix}1&2&3&4\end{pmatrix}", "(1,2,3,4)"],
    ),
    "clock times": (r"2:20 \text{ p.m.}", ["2:20", "02:20 PM"], ["3:30", "2:20 am", "20"]),
    "whole hours": ("11:00", ["11:00"], ["7:00", "0"]),
    "ratios": ("2:5", ["2 : 5", r"\frac{2}{5}"], ["5:2"]),
    "long ratios": ("1:3:9", ["1 : 3 : 9"], ["1:9:3"]),
    "sequences": (r"2, 4, \ldots, 2n", [r"2,4,\dots,2n"], [r"1, 3, \ldots, 2n"]),
    "bases": ("1201_3", ["1201_{3}", "1201"], ["1201_4"]),
    "choices": ("C", ["(C)", r"\text{(C)}", "c", "C) 17", r"\textbf{(C)}\ 17", "Option C"], ["B", "C or D", "(C) (D)"]),
    "all the choices": ("A", ["A."], ["A, B, C, D", "ABCD", "A) 1 B) 2", "A/B"]),
    "words": (r"\text{listen}", ["Listen", r"\textbf{listen}"], ["silent", "listen or not"]),
    "phrases": ("no solution", [r"\text{No solution}"], ["0"]),
    "hedges by equality": ("9", ["9 = 9.0"], ["9 = 8", r"9 \approx 4.5", "x = 9 = 8"]),
    "exact and rounded": (r"\sqrt{7}", [r"\sqrt{7} \approx 2.65"], [r"\sqrt{7} \approx 9.5", r"\sqrt{7}+10^{-70}"]),
    "fraction and rounded": ("2/7", [r"\frac27 ≈ 0.29"], ["2/7 = 0.5"]),
    "standard form": ("0", ["a + b = 0"], ["4x - y + 2 = 0"]),
    "numbers in words": ("64", ["sixty-four", r"\text{The answer is 64}"], ["sixty", "four"]),
    "sets": (r"\{3, 8\}", ["8, 3", r"\{8\} \cup \{3\}"], ["(3, 8)", "[3, 8]"]),
    "set-builder notation": (r"\{t \mid t \le 2\}", [r"(-\infty, 2]", "t <= 2"], ["t < 2"]),
    "repeated roots": ("3, 3, 4", ["4, 3, 3"], ["3, 4, 4", "3, 4"]),
    "chains": ("p < q < r", ["r > q > p"], ["q < p < r", "p < q"]),
    "degrees in functions": (r"\sin 25^\circ", [r"\cos 65^\circ"], [r"\sin 25"]),
    "primes": ("2g'(x)", [], ["2g(x)"]),
    "doubled backslashes": (r"\\frac{2}{9}", ["2/9"], ["2"]),
    "hedges": ("1/2", [r"\frac12 \text{ or } 0.5"], ["1/2 or 1/3", "1/3, 1/2", r"\{1/2, 2\}", "(1/2, 1)", "1/2; 3"]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_answer_is_compared_correctly(kind):
    gold, right, wrong = KINDS[kind]
    expected = dict.fromkeys([gold, *right], True) | dict.fromkeys(wrong, False)
    verdicts = {answer: check_math(rf"So we get $\boxed{{{answer}}}$.", gold, timeout=60) for answer in expected}
    assert {answer: verdict for answer, verdict in verdicts.items() if verdict is not expected[answer]} == {}


@pytest.mark.parametrize(
    "gold",
    [
        1250,
        1250.0,
        np.int64(1250),
        Fraction(2500, 2),
        ["1249", "1250"],
        np.array(["", "1250"]),
        " $1250$\n",
        "Each of the 50 crates holds 25, so 50*25=<<50*25=1250>>1250.\n#### 1,250",
        r"Adding 1000 and 250 gives $\boxed{1250}$, as 4 checks confirm.",
        "The answer is 1250.",
    ],
)
def test_references_are_read_as_data_sets_hold_them(gold):
    assert check_math("", gold) is False
    assert check_math("1250", gold) is True
    assert check_math("250", gold) is False


@pytest.mark.parametrize(
    "gold",
    [
        None,
        "",
        " ",
        [],
        float("nan"),
        "nan",
        "$$",
        "???",
        r"\frac{1}{",
        "3 +",
        "1/0",
        r"\boxed{}",
        "9" * 5000,
        SENTENCE,
    ],
)
def test_an_unreadable_reference_is_unscored_whatever_the_completion(gold):
    assert check_math("", gold) is None
    assert [check_math(text, gold) for text in ("", "2", rf"\boxed{{{gold}}}")] == [None] * 3


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.fractions(-(10**6), 10**6, max_denominator=999), st.fractions(-9, 9, max_denominator=999))
def test_fractions_match_exactly_when_they_are_equal(value, shift):
    answer = value + shift
    latex = rf"\frac{{{answer.numerator}}}{{{answer.denominator}}}"
    for completion in (rf"\boxed{{{latex}}}", f"It comes to {answer}.", f"Answer: ${latex}$"):
        assert check_math(completion, str(answer)) is True
        assert check_math(completion, str(value)) is (shift == 0)


PIECES = [*"(){}[],;=<>+-/:.%&12 ", r"\{", r"\}", r"\pm ", r"\pmod", r"\cup ", " or ", "x", r"\\", r"\approx ", "1.5"]
PIECES += [r"\begin{pmatrix}", r"\end{pmatrix}", r"\frac", "(1,2)", "(x,y)", " cm"]
NOISE = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(NOISE, NOISE)
def test_parsing_random_text_always_terminates(answer, gold):
    algebra = SimpleNamespace(parses=lambda _: True, equivalent=lambda *_: False, approximate=lambda _: None)
    grader = AnswerComparer(algebra)
    assert grader.same(answer, gold) in (True, False)
    assert not grader.readable(gold) or grader.same(gold, gold)
