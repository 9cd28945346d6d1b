"""These test how the graders handle the question, a truncated completion, and references in other shapes."""

import pytest

from whyrl.rewards import check_math, check_text, compute_score, math_reward


@pytest.mark.parametrize(
    "gold", ['["8"]', "['8']", '[ "8" ]', "('8',)", "['9' '8']", '["9", "8"]', "[8]", '"8"', "'8'"]
)
def test_a_list_that_was_saved_as_text_is_a_list(gold):
    replies = [r"\boxed{8}", "It is 8.", "What is 3 + 5?", r"\boxed{3+5}", "98"]
    assert [check_math(reply, gold) for reply in replies] == [True, True, False, False, False]


def test_saved_lists_keep_their_latex_and_intervals_stay_intervals():
    for gold in (r'["\\frac{1}{4}"]', r"['\frac{1}{4}']"):
        assert check_math("0.25", gold) is True
    assert [check_math(reply, "[1, 2]") for reply in ("1", r"\boxed{[1,2]}")] == [False, True]
    assert check_text("Köln", r'["Cologne", "K\u00f6ln"]') is True
    assert check_math("1", "[]") is check_math("1", '[""]') is None


REWRITINGS = [  # the question, the reference, right answers, and answers of the same value that are wrong
    (
        "Factor x^2 + 2x - 15.",
        "(x-3)(x+5)",
        ["(x+5)(x-3)", "-(3-x)(x+5)", "x^2+2x-15 = (5+x)(x-3)"],
        ["x^2+2x-15", "2x+x^2-15", "1(x^2+2x-15)", "x(x+2)-15", "x^2+5x-3x-15", r"\frac{1}{2}(2x^2+4x-30)"],
    ),
    ("Factorise $a^4-b^4$ completely.", "(a-b)(a+b)(a^2+b^2)", ["(a^2+b^2)(a+b)(a-b)"], ["(a^2-b^2)(a^2+b^2)"]),
    ("Factor 6y + 12", "6(y+2)", ["(2+y) \\cdot 6"], ["6y+12", "2(3y+6)"]),
    ("Factor t² - 4t + 4", "(t-2)^2", ["(t-2)(t-2)", "(2-t)^2"], ["t^2-4t+4"]),
    ("Give the prime factorization of 72.", r"2^3 \cdot 3^2", [r"3^2 \times 2^3"], ["72", r"8 \cdot 9"]),
    ("Expand (a+b)(a-b).", "a^2-b^2", ["-b^2+a^2"], ["(a+b)(a-b)", "(a-b)(b+a)", "a^2+ab-ab-b^2", "a(a-b)+b(a-b)"]),
    (r"Simplify \(\frac{x^2-1}{x-1}\).", "x+1", ["1+x"], ["(x^2-1)/(x-1)", r"\frac{(x-1)(x+1)}{x-1}"]),
    ("Simplify 3(x+1) + 3(x+1).", "6x+6", ["6(x+1)"], ["3(x+1)+3(x+1)"]),
    (r"Simplify $\sqrt{50}$.", r"5\sqrt{2}", [r"\sqrt{2} \cdot 5"], [r"\sqrt{50}"]),
    (r"Rationalize $\frac{1}{\sqrt{3}}$.", r"\frac{\sqrt{3}}{3}", [r"\sqrt{3}/3"], [r"1/\sqrt{3}"]),
    ("Reduce 6/8 to lowest terms.", r"\frac{3}{4}", ["3/4"], [r"\frac{6}{8}"]),
    ("Write 0.35 as a fraction.", "7/20", [r"\frac{7}{20}"], ["0.35"]),
    ("What is 2^10?", "1024", ["1,024"], ["2^{10}"]),
    ("Give 2x + y = 3 in slope-intercept form.", "y = -2x + 3", ["y = 3 - 2x"], ["2x+y=3"]),
    ("Vereinfache $2z + 3z$.", "5z", [r"5 \cdot z"], ["3z+2z"]),
    # Nothing is to be rewritten in these, though the question holds the answer's value.
    ("It rains with a chance of 0.5. What is the chance that it does not?", "1/2", ["0.5"], []),
    ("Find the inverse of f(x) = 1/x.", r"\frac{1}{x}", ["1/x", "f^{-1}(x) = 1/x"], []),
    ("Which is larger, $2x+1$ or $2x$?", "1+2x", ["2x+1"], []),
    ("Differentiate x^3 + 3x^2.", "3x(x+2)", ["3x^2+6x"], []),
    ("A pen costs $5.00. Convert that at a rate of 1.", "5", ["5.00"], []),
    ("If x = 2 and y = x, what is y?", "y = 2", ["2", "y=2.0"], []),
]


@pytest.mark.parametrize(("question", "gold", "right", "wrong"), REWRITINGS, ids=[row[0] for row in REWRITINGS])
def test_restating_the_question_is_wrong(question, gold, right, wrong):
    assert [a for a in right + wrong if check_math(rf"\boxed{{{a}}}", gold, timeout=60, question=question)] == right


def test_the_question_reaches_the_grader_from_trl_and_verl():
    question, gold, replies = "Factor n^2 - 9.", "(n-3)(n+3)", [r"\boxed{n^2-9}", r"\boxed{(n+3)(n-3)}"]
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    for prompt in (question, chat):
        assert math_reward(replies, prompts=[prompt] * 2, answer=[gold] * 2) == [0, 1]
    assert [compute_score("", reply, gold, {"question": question})["score"] for reply in replies] == [0, 1]
    assert math_reward(replies, answer=[gold] * 2) == [1, 1]


@pytest.mark.parametrize(
    ("completion", "is_marked"),
    [
        ("42", False),
        ("She has 12 + 30 = 42", False),
        ("She has 42 hens. Next we", False),
        ("Answer: She starts with 42", False),
        ("Answer: 12 + 30 = 42\nThen we take", False),
        ("We add. The answer is 12 + 30 = 42", False),
        (r"It is \boxed{42}. To check, 7 times", True),
        ("<answer>There are 42.</answer> I used 2", True),
        ("We add.\n#### 42", True),
        ("The answer is 42. Let me check 3", True),
        ("We add. The answer is 12 + 30 = 42. Let me", True),
        ("Answer: x = 42\nand", True),
    ],
)
def test_a_truncated_completion_counts_only_with_a_marked_answer(completion, is_marked):
    assert check_math(completion, "42") is True
    assert check_math(completion, "42", truncated=True) is is_marked


def test_truncated_words_may_be_the_start_of_another_answer():
    replies = ["York", "<answer>York</answer> is", "Answer: York. It"]
    assert [check_text(reply, "York", truncated=True) for reply in replies] == [False, True, True]


@pytest.mark.parametrize(
    ("answer", "gold", "same"),
    [
        *[(a, b, True) for a, b in [("3.0", "3"), ("3", 3.0), ("2.50", "2.5"), (".5", "0.5"), ("+4", "4")]],
        *[(a, b, True) for a, b in [("1,000.00", "1000"), ("2.50 kg", "2.5 kg"), ("−3.0", "-3"), ("0.0", "0")]],
        *[(a, b, False) for a, b in [("30", "3"), ("3.01", "3"), (".5", "5"), ("7", "007"), ("1.10.2", "1.1.2")]],
    ],
)
def test_the_text_grader_compares_numbers_by_value(answer, gold, same):
    assert check_text(f"<answer>{answer}</answer>", gold) is same


@pytest.mark.parametrize(
    "gold", ["<answer>C</answer>", "<think>Not B.</think>\n<answer> C </answer>", r"\boxed{C}", "Answer: C", "#### C"]
)
@pytest.mark.parametrize("check", [check_text, check_math])
def test_a_reference_may_mark_its_answer_as_a_completion_does(check, gold):
    assert [check(reply, gold) for reply in (gold, "C", "<answer>B</answer>")] == [True, True, False]


@pytest.mark.parametrize("form", ["<|begin_of_box|>7<|end_of_box|>", "<|answer|>7<|/answer|>", "[ANSWER]7[/ANSWER]"])
def test_other_spellings_of_the_answer_tags_are_read(form):
    assert check_math(f"{form} Checked 2 ways.", "7") is check_text(f"{form} Checked 2 ways.", "7") is True
