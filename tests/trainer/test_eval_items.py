"""When two prompts count as the same problem."""

from whyrl.trainer.eval_items import normalized


def test_spacing_is_ignored_unless_it_separates_two_numbers():
    assert normalized("What is 1 + 12 ?") == normalized("what is 1+12")
    assert normalized("Label 1  12") == normalized("label 1\n12") != normalized("Label 11 2")
