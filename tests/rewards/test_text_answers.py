import numpy as np
import pytest

from whyrl.rewards import check_text


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        ("Nairobi", "nairobi"),
        ("It lies in Kenya.\nAnswer: **Nairobi**.", "Nairobi"),
        ("The answer is Nairobi. It lies in Kenya.", "Nairobi"),
        ("The answer is St. Louis.", "St Louis"),
        ("Or Mombasa?</think>Nairobi<|im_end|>", "Nairobi"),
        (r"So: \boxed{\text{Nairobi}}", "Nairobi"),
        ("<answer>Mombasa</answer> No, that is the port. <answer>\nNairobi\n</answer>", "Nairobi"),
        ("<answer>the Nile</answer>", "Nile"),
        ("<answer>Sao Paulo</answer>", "São Paulo"),
        ("<answer>“O’Neill”</answer>", "O'Neill"),
        ("<answer>well known</answer>", "well-known"),
        ("<answer>USA</answer>", "U.S.A."),
        ("<answer>12,000</answer>", 12000),
        ("<answer>東京。</answer>", "東京"),
        ("<answer>Bombay</answer>", ["Mumbai", "Bombay"]),
        ("<answer>Bombay</answer>", np.array(["Mumbai", "Bombay"])),
        ("<answer>(a)</answer>", "A"),
        ("<answer>B) Nairobi</answer>", "B"),
        ("Answer: B. Nairobi", "B"),
        ("The answer is Nairobi because it is the capital.", "Nairobi"),
        ("<answer>The The</answer>", "The The"),
        ("<answer>?</answer>", "?"),
    ],
)
def test_another_spelling_of_the_answer_is_right(completion, gold):
    assert check_text(completion, gold) is True


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        ("", "Nairobi"),
        ("<answer> </answer>", "Nairobi"),
        ("<answer>Nair</answer>", "Nairobi"),
        ("<answer>Nairobi or Mombasa</answer>", "Nairobi"),
        ("<answer>Mombasa</answer><answer>Nairobi</answer>", "Nairobi"),
        ("The answer is Nairobi. Or Mombasa.", "Nairobi"),
        ("<answer>not Nairobi</answer>", "Nairobi"),
        ("<answer>Nairobi", "Nairobi"),
        ("<think><answer>Nairobi</answer> unless", "Nairobi"),
        ("<answer>the</answer>", "A"),
        ("<answer>A, B</answer>", "B"),
        ("<answer>A) Kenya B) Peru</answer>", "A"),
        ("<answer>vitamin</answer>", "vitamin A"),
        ("<answer>C</answer>", "C++"),
        ("<answer>314</answer>", "3.14"),
        ("<answer>8</answer>", "-8"),
        ("<answer>かき</answer>", "かぎ"),
        ("<answer>!</answer>", "?"),
        ("<answer></answer>", ["", "Nairobi"]),
    ],
)
def test_a_different_answer_is_wrong(completion, gold):
    assert check_text(completion, gold) is False


@pytest.mark.parametrize("gold", ["", "  ", None, [], [""], float("nan")])
def test_an_empty_reference_is_unscored(gold):
    assert check_text("<answer></answer>", gold) is None
