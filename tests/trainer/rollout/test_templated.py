"""Prompts that are already templated, or that begin the reply."""

import json

import pytest
from real_templates import chat_for
from scripted import CHATML, act_out, save_byte_model, setup_for

from whyrl.trainer.preflight import consistency

ASK = {"role": "user", "content": "2 + 5?"}
TEMPLATED = "<|im_start|>user\n2 + 5?<|im_end|>\n<|im_start|>assistant\n"
WITH_DEFAULT_SYSTEM = "<|im_start|>system\nBe kind.<|im_end|>\n" + CHATML
LLAMA = (
    "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n2 + 5?<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n"
)


def prefilled(text):
    return [ASK, {"role": "assistant", "content": text}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("prompt", [TEMPLATED, TEMPLATED + "Let me see.", [{"role": "user", "content": TEMPLATED}]])
def test_text_in_the_models_own_template_goes_in_as_it_is(prompt):
    chat = chat_for(WITH_DEFAULT_SYSTEM)
    assert chat.decode(chat.prompt_ids(prompt)) == (prompt if isinstance(prompt, str) else TEMPLATED)


@pytest.mark.parametrize(
    ("prompt", "start"),
    [
        (LLAMA, ""),
        (LLAMA + "So", "So"),
        ("<bos><start_of_turn>user\n2 + 5?<end_of_turn>\n<start_of_turn>model\n", ""),
        ("<|im_start|>user\n2 + 5?<|im_end|>\n", ""),
        (TEMPLATED + "7<|im_end|>\n", ""),
    ],
)
def test_other_templated_text_is_templated_once(prompt, start):
    chat = chat_for(CHATML)
    assert chat.decode(chat.prompt_ids(prompt)) == TEMPLATED + start


def test_a_question_about_a_template_is_still_a_question():
    chat = chat_for(CHATML)
    assert chat.decode(chat.prompt_ids(f"What is {LLAMA}")) == TEMPLATED.replace("2 + 5?", f"What is {LLAMA}")


@pytest.mark.parametrize("prompt", [TEMPLATED + "So", LLAMA + "So"])
def test_a_templated_demonstration_is_templated_once(prompt):
    chat = chat_for(CHATML)
    (segment,) = chat.demonstration([{"role": "user", "content": prompt}, {"role": "assistant", "content": " 7"}])
    assert chat.decode(segment.ids) == TEMPLATED + "So 7<|im_end|>"


def test_a_thought_that_the_template_opens_is_not_opened_twice():
    chat = chat_for(CHATML.replace("assistant\n", "assistant\n<think>\n"))
    assert chat.decode(chat.prompt_ids(prefilled("<think>\nFirst"))) == TEMPLATED + "<think>\nFirst"


@pytest.mark.parametrize(
    ("prompt", "start", "said", "reward"),
    [
        (prefilled("It is \\boxed{"), "It is \\boxed{", "7}, not 8.", 1),
        (prefilled("<think>"), "<think>", "Maybe 7", 0),
        (prefilled("Working:\n<think>"), "Working:\n<think>", "Hm.</think> 7", 1),
        (TEMPLATED, "", "7", 1),
        (LLAMA + "So", "So", " 7", 1),
    ],
)
def test_the_model_continues_a_prefilled_reply_and_only_its_own_tokens_are_trained(
    model, tmp_path, prompt, start, said, reward
):
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": prompt, "answer": 7}))
    settings = {"task.train": str(tmp_path / "data.jsonl"), "task.eval": {}, "reward.correctness": "math"}
    setup = setup_for(model, **settings, **{"rollout.max_tokens": 64})
    (episode,), sampler = act_out(setup, [said])
    assert setup.chat.decode(sampler.prompts[0]) == TEMPLATED + start
    assert setup.chat.text(episode.written) == said
    assert (episode.completion, episode.rewards["correct"]) == (start + said, reward)
    assert [*consistency.template(setup, [episode]), *consistency.mask(setup, [episode])] == []
