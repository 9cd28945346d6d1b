"""What the doctor finds in logged completions."""

import pytest
from simulated_runs import run_of

from whyrl.doctor.diagnose import diagnose_run
from whyrl.runs import Sample


def well_graded(step, index):
    """Return a right answer with reward 1, or a wrong one with reward 0."""
    given = 12 + index % 2
    working = f"Attempt {index}: three boxes hold four pears each, so I multiply the boxes by the pears in one box."
    return Sample(
        step, f"question {index // 4}", f"{working} The answer is \\boxed{{{given}}}.", 13 - given, answer="12"
    )


def findings_with(completion, reward=0.0, answer="12", every=2):
    """Diagnose ten steps. From the sixth on, some completions are replaced by this one."""
    samples = [
        Sample(step, f"question {index // 4}", completion, reward, answer=answer)
        if step > 5 and index % every == 0
        else well_graded(step, index)
        for step in range(1, 11)
        for index in range(16)
    ]
    return {finding.id: finding for finding in diagnose_run(run_of({}, samples=samples)).findings}


def test_well_graded_completions_give_no_finding():
    assert findings_with("I make it \\boxed{7}.") == {}


@pytest.mark.parametrize(
    ("symptom", "completion"),
    [
        ("repetition", "Let me check that again. " * 60),
        ("tool-spam", "<search>pears</search> hm <search>Pears</search> and <search>pears </search>"),
        ("format-errors", "<answer> seven"),
        ("format-errors", '<tool_call>{"name": "add", </tool_call>'),
    ],
)
def test_a_bad_pattern_is_dated_and_quoted(symptom, completion):
    finding = findings_with(completion)[symptom]
    assert (finding.severity, finding.onset_step) == ("warning", 6)
    assert completion[:12] in finding.examples[0]
    assert len(finding.examples[0]) < 350


@pytest.mark.parametrize(
    ("completion", "reward", "symptom", "cause"),
    [
        ("<answer></answer>", 1.0, "reward-hacking", "reward-false-positive"),
        ("It is \\boxed{99}.", 1.0, "reward-hacking", "reward-false-positive"),
        ("It is \\boxed{12.0}.", 0.0, "reward-false-negative", "reward-false-negative"),
    ],
)
def test_a_reward_that_does_not_match_the_answer_is_found(completion, reward, symptom, cause):
    finding = findings_with(completion, reward)[symptom]
    assert (finding.severity, finding.causes[0].id) == ("warning", cause)
    assert completion in finding.examples[0]


def test_a_right_answer_in_another_form_may_be_rewarded():
    assert findings_with("It is \\boxed{\\frac{1}{2}}.", 1.0, answer="0.5") == {}


def test_identical_completions_in_a_group_point_to_the_sampler():
    finding = findings_with(well_graded(1, 1).completion, every=1)["no-reward-variance"]
    assert finding.causes[0].id == "sampling-override"
