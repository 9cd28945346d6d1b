"""Which answer a completion commits to."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whyrl.errors import InputError
from whyrl.rewards import check_math, check_text
from whyrl.rewards.math.extract import final_answer

SAYS_42 = [
    "42",
    "42.",
    "42!",
    "12 + 30 = 42",
    "12+30=42<|im_end|>",
    "The sum of 12 and 30 is 42.",
    "12 plus 30 equals 42",
    "12 + 30 is 42",
    "Answer: 12 + 30 = 42",
    "Answer: The sum of 12 and 30 is 42.",
    "The answer to 12 + 30 is 42.",
    "Answer: 12 apples + 30 apples = 42 apples",
    "The answer is 42 eggs in 7 boxes.",
    "The answer is 42, because 6 rows of 7 were sold.",
    "The answer is 42 (6 rows of 7).",
    "The answer is 42. That took 3 steps.",
    "The answer is: 42\r\n\r\nChecked 2 ways.",
    "The answer is 42, not 41.",
    "The answer is therefore 42 since 2 were lost.",
    "We tried 3 ways.\n\n**Final Answer:** **42**\n\nThat makes 4.",
    "### Final Answer\n\n$$\n42\n$$\n\nSee step 2.",
    "Final Answer: The final answer is $42$. I hope it is correct.",
    "Answer:\n12 + 20 = 32\n32 + 10 = 42",
    "Answer: First add the 12 red ones to the pile.\nThat leaves 42.",
    "Answer: She had 12 hens. She bought 30 more. Now she has 42.",
    "#### 42\n" + "Nothing more to add in these 3 lines. " * 400,
    "#### Step 1\nAdd.\n#### 2. Finish up\nWe get 42.",
    '{"answer": "42"}',
    '{"answer": 42, "steps": 3}',
    "He has 6 * 7 = <<6*7=42>>42 left",
    "The answer is 12 + 30, which is 42.",
    "She earns 7 hours x $6 = $42.",
    "That is 4,200/100 = 42 dollars.",
    "The answer is simple. 12 + 30 = 42",
    r"\boxed{42}, in a \boxed as you asked",
    "答案是42。",
    "She keeps 42 stamps, in the end, I think.",
    "It costs $42.00.",
    "He had $50 and now has $42.",
    "Of the 50, 42 remain.",
    "It is 42, not 41.",
    "It is a 42-day trip.",
    "Result:\n- 42",
    "Total - 42",
    "So the total is **42**.",
    "So the total is *42*.",
    "Hence (after adding) we have (42).",
    "Therefore $x = 42$, where $x$ counts the hens.",
    "Thus\n\\[\n12 + 30\n= 42\n\\]\nas claimed.",
    "She earns 42/hour.",
    "We get 42. The answer is correct.",
    r"\fbox{42}",
    r"$\boxed 42$",
    r"\boxed {42} after 3 tries",
    r"Answer: \boxed{42}",
    r"\boxed{42}. The answer is divisible by 7.",
    r"\boxed{42} \boxed{42}" + "\n**Final Answer**\n" + r"\boxed{42}",
    r"I had \boxed{39}, but that missed a row, so it is \boxed{42}.",
    r"I had \boxed{39}. On reflection the final answer is 42.",
    r"The answer is 39. Hold on: \boxed{42}",
    r"Put it in \boxed{}: \boxed{42}",
    r"<think>\boxed{39}?</think>It is 42.",
    "Maybe 39.\n</think>\n42",
    "<answer>42</answer> That took 3 steps.",
    r"<answer>\boxed{42}</answer>",
    "<answer>\n12 + 30 = 42\n</answer>",
    "<answer>There are 42 hens.</answer>",
    "<answer>39</answer> No, I miscounted. <answer>42</answer>",
]
DOES_NOT_SAY_42 = [
    "",
    "12 + 30",
    "What is 12 + 30?",
    "What is 0 + 42?",
    "The sum is 0 + 42",
    "So we compute 84 - 42",
    "So we compute 2 x 42",
    "So we have 42 +",
    "42 + 5 =",
    r"\boxed{12+30}",
    "Answer: 12 + 30",
    "It is -42.",
    "It is −42.",
    "It is -$42.",
    "It is 1/42.",
    "It is 0.42.",
    "It is .42",
    "It is 1,042.",
    "It is 2^42.",
    "It is 2**42.",
    "It is 42 million.",
    "It is 42x.",
    r"It is 42\pi.",
    r"It is \sqrt{42}.",
    r"It is \frac{1}{42}.",
    "It is at 3:42.",
    "So x > 42.",
    "See room B42.",
    "It is not 42.",
    "The answer is not 42.",
    "It is 41 or 42.",
    "It is 41, or maybe 42.",
    "It could be 40, 41, 42",
    "Somewhere in 40-42.",
    "The answer is 42 or 43.",
    "The answer is 42 (or 43).",
    "The answer is 42 hens or 43 hens.",
    "The answer is 42. Or 43.",
    "The answer is 42 or more.",
    "What is 0 plus 42?",
    "The answer is 42, 43, 44.",
    "The answer is 42 43 44",
    "The answer is 42 plus 1.",
    "Answer: 42\nAnswer: 43",
    "#### 42 or 43",
    r"\boxed{41} or \boxed{42}",
    r"$\boxed{41}$, $\boxed{42}$",
    r"It may be \boxed{41}, or it may well be \boxed{42}.",
    "\\boxed{41}\n\\boxed{42}",
    r"\boxed{42} or 43",
    r"\boxed{42}, sorry: \boxed{39}",
    r"\boxed{42}. Wrong. \boxed{4",
    r"\boxed{42}. Wrong. \boxed{}",
    r"\boxed{42",
    r"\boxed{42}. Wrong. The final answer is",
    r"<think>\boxed{42}, unless",
    r"<think>\boxed{42}</think>",
    r"<think>no</think>42<think>Or is it",
    "<answer>42",
    "42 <answer></answer>",
    "<answer>41</answer><answer>42</answer>",
]


@pytest.mark.parametrize("completion", SAYS_42, ids=lambda text: text[:60])
def test_the_answer_is_found(completion):
    assert check_math(completion, "42") is True, final_answer(completion)


@pytest.mark.parametrize("completion", DOES_NOT_SAY_42)
def test_mentioning_the_reference_is_not_an_answer(completion):
    assert check_math(completion, "42") is False, final_answer(completion)


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        ("The chance is 3/8, roughly speaking.", "0.375"),
        ("He ate 2 1/4 pies.", "9/4"),
        ("The total is $1,234.50, tax included.", "1234.5"),
        ("It rose by 15 percent.", "0.15"),
        ("It falls to -7 degrees.", "-7"),
        ("That is 6.02 x 10^23 atoms.", "6.02e23"),
        ("They meet at 4:05 pm today.", "4:05"),
        ("The roots are x = 2 and x = -9.", "-9, 2"),
        (r"The roots are $\boxed{2}$ and $\boxed{-9}$.", "-9, 2"),
        ("The vertex is at (3, -1).", "(3,-1)"),
        ("The answer is (3, -1).", "(3,-1)"),
        (r"The area is $\frac{9\pi}{2}$ square units.", r"4.5\pi"),
        (r"The side is 5\sqrt{3}.", r"\sqrt{75}"),
        ("The derivative is 6x + 2.", "2(3x+1)"),
        ("The answer is x + y.", "y+x"),
        (r"Answer: $\left\{1, 2\right\}$", "2, 1"),
        (r"\boxed{\left\{\frac{1}{2^{3}}, 2\right\}}", "2, 1/8"),
        ("Since 3 is odd, the answer is (B).", "B"),
        ("Answer: B. Both are equal to 3.", "B"),
        ("The answer is **D**, because 4 is even.", "D"),
        ("Since 7 is prime, the answer is yes.", "Yes"),
        ("<answer>odd</answer>", "odd"),
    ],
)
def test_an_answer_is_taken_whole(completion, gold):
    assert check_math(completion, gold, timeout=60) is True, final_answer(completion)


def test_boxed_reads_a_box_or_nothing():
    assert [final_answer(text, "boxed") for text in ("42", "Answer: 42", "#### 42", "<answer>42</answer>")] == [
        None
    ] * 4
    assert final_answer(r"\boxed{42}. The answer is 7", "boxed") == "42"


def test_prose_without_an_answer_has_none():
    assert final_answer("I am sorry, I do not know.") is None


@pytest.mark.parametrize("options", [{"extract": "last"}, {"timeout": 0}, {"timeout": float("nan")}])
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        check_math("1", "1", **options)


PIECES = [r"\boxed{", "}", "{", "(", ")", "$", "Answer:", "####", "<answer>", "</answer>", "</think>", r"\frac", "\\"]
PIECES += [" ", "\n", ",", " or ", "=", "-", "/", "^", ".", "%", "1", "0", "x", "²", "٣", "e", r"\pm", "*", "\ud800"]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_noise_is_wrong_and_never_an_error(noise):
    assert check_math(noise, "77") is False
    assert check_math(rf"\boxed{{{noise}}}", "77") is False
    assert check_text(noise, "Oslo") is False


@pytest.mark.parametrize("piece", [*PIECES, "1,", "1 ", "1 or ", r"\boxed{1}", r"\(", r"\[", "answer is ", "<|", "a"])
def test_a_flood_is_wrong_and_never_an_error(piece):
    for flood in (piece * 10_000, rf"\boxed{{{piece * (990 // len(piece))}}}"):
        assert check_math(flood, "77") is False
        assert check_text(flood, "Oslo") is False


MARKS = ["%d", r"\boxed{%d}", "Answer: %d", "#### %d", "<answer>%d</answer>", "x = %d", "$%d$", r"\text{%d}"]
JOINS = [" ", ", ", " or ", " and ", "\n", ". ", " = ", " ≈ ", "; ", "/", " (", r" \pm "]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(MARKS), min_size=3, max_size=3), st.sampled_from(JOINS), st.sampled_from(MARKS))
def test_no_completion_is_rewarded_for_two_guesses(marks, join, outer):
    guesses = (17, 23, 31)
    completion = outer.replace("%d", join.join(mark % guess for mark, guess in zip(marks, guesses, strict=True)))
    assert sum(check_math(completion, guess) for guess in guesses) <= 1


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        ("The answer is negative 4.", "-4", "4"),
        ("At dawn it is minus 4 degrees.", "-4", "4"),
        ("So 10 minus 4 is 6.", "6", "-4"),
        ("The answer is 2 and a half.", "2.5", "2"),
        ("The side is the square root of 5.", r"\sqrt5", "5"),
        ("Answer: the square root of 16 is 4.", "4", "16"),
        (r"\boxed{\textbf{(D) } 40}", "40", "41"),
        (r"\boxed{40}", r"\textbf{(D) } 40", r"\textbf{(D) } 41"),
        (r"\boxed{{5 \over 8}}", "0.625", "5"),
        (r"\boxed{\arcsin(3/7)}", "np.arcsin(3/7)", "np.arccos(3/7)"),
        (r"\boxed{\text{no solution}}", r"\emptyset", "0"),
    ],
)
def test_words_and_labels_around_a_value_are_understood(completion, right, wrong):
    assert (check_math(completion, right), check_math(completion, wrong)) == (True, False)


def test_a_list_of_choices_is_still_a_hedge():
    assert check_math(r"\boxed{(A) 40 (B) 41}", "40") is False
