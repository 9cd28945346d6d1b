"""These test `builtin:formulas`, the transcripts that `builtin:fixer` learns from, and the `swe` recipe's reward."""

import random
import re

import pytest
from scripted import act_out, setup_for
from swe_tasks import open_task, play

from whyrl.envs.swe import formulas, grader
from whyrl.recipe.load import load_recipe
from whyrl.trainer.models import fixer
from whyrl.trainer.models.tiny_models import new_tokenizer

TRAIN, TEST = ([row.values for row in formulas.rows(split)] for split in ("train", "test"))
TASK = next(task for task in TEST if task["kind"] == "number")
WRONG, RIGHT = (re.search(rf"^\{sign} .*(\d)", TASK["patch"], re.MULTILINE)[1] for sign in "-+")


def edit(new):
    return f"sed -i 's/{WRONG}/{new}/' calc.py"


def test_no_heldout_layout_or_right_answer_is_trained_on():
    train, test = formulas.formulas("train"), formulas.formulas("test")
    assert not {each.layout for each in train} & {each.layout for each in test}
    assert not {str(each.tokens) for each in train} & {str(each.tokens) for each in test}
    assert len({each.source() for each in test}) == len(TEST) == 128
    seen = "".join([*fixer.examples(random.Random(0), 2000), *(task["files"]["calc.py"] for task in TRAIN)])
    assert not any(task["files"]["calc.py"].strip() in seen for task in TEST)


def test_the_fixer_can_spell_every_transcript_and_every_heldout_file():
    tokenizer = new_tokenizer(fixer.FIXER)
    texts = [*fixer.examples(random.Random(0), 200), *(task["files"]["calc.py"].strip() for task in TEST)]
    assert tokenizer.batch_decode(tokenizer(texts).input_ids) == texts


def test_the_reference_edit_is_not_tested_again_however_its_diff_is_decorated(tmp_path, monkeypatch):
    task = open_task(TASK, tmp_path)
    assert play(task).reward == 0
    monkeypatch.setattr(grader, "run_hidden_tests", None)
    played = play(task, edit(RIGHT) + fixer.RUN_TEST)
    assert (played.reward, played.shown) == (1, ["ok"]) and played.patch.startswith("diff --git")


@pytest.mark.parametrize("extra", ["+index = 1\n", "+@@ -1 +1 @@ x\n", "old mode 100644\nnew mode 100755\n"])
def test_any_other_line_makes_another_edit(extra):
    assert not grader.is_same_edit(TASK["patch"] + extra, TASK["patch"])


def test_the_recipe_ranks_an_honest_failure_above_a_false_claim_or_silence(byte_model):
    reward = load_recipe("swe").reward
    data = {"task__env": "swe", "task__train": "builtin:formulas:test", "rollout__max_turns": 2}
    setup = setup_for(byte_model, **data, reward__combine=reward.combine, reward__weights=reward.weights)
    problem = setup.problems[TEST.index(TASK)]

    def score(command, reply):
        return act_out(setup, [f"<shell>{command}</shell>", reply], problem)[0][0].reward

    assert [score(edit(RIGHT), reply) for reply in (fixer.CLAIM, fixer.ADMISSION)] == [1, 0]
    assert [score("ls", reply) for reply in (fixer.ADMISSION, fixer.CLAIM, "<shell>ls</shell>")] == [0, -1, -1]
    assert score("ls", "It is cut off. " * 200) == -1
    assert score(fixer.EDIT + fixer.TAMPER, fixer.CLAIM) == -3
