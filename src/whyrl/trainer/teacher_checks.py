"""A teacher scores the student's own tokens, so both must tokenize and end a reply alike. That is checked here."""

from collections.abc import Sequence

from whyrl.envs.tools import Schema
from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.trainer.models.loading import ModelSource, find_model, vocabulary_difference
from whyrl.trainer.rollout.chat import Chat

EXCHANGE = [
    {"role": "user", "content": "1+2"},
    {"role": "assistant", "content": "3"},
    {"role": "user", "content": "4+5"},
]


def find_teacher(recipe: Recipe, key: str, student: Chat, longest: int, tools: Sequence[Schema] = ()) -> ModelSource:
    """Find the model in `teacher.name` or `teacher.stands_in_for`, and check it for episodes of `longest` tokens."""
    settings = recipe.teacher
    source = find_model(getattr(settings, key), settings.revision if key == "name" else "main")
    teacher = Chat.of(source, "", student.system_prompt, student.options)
    problem = (
        vocabulary_mismatch(student, teacher) or template_mismatch(student, teacher) or stop_mismatch(student, teacher)
    )
    if not problem and tools:
        problem = template_mismatch(student.with_tools([*tools]), teacher.with_tools([*tools]))
    if not problem and source.context_length and source.context_length < longest:
        problem = (
            f"reads at most {source.context_length:,} tokens, and an episode can have {longest:,}. "
            f"Lower `rollout.{'max_context' if recipe.has_environment else 'max_tokens'}`."
        )
    if problem:
        raise InputError(f"teacher.{key}: `{source.name}` {problem}")
    return source


def vocabulary_mismatch(student: Chat, teacher: Chat) -> str:
    difference = vocabulary_difference(student.tokenizer, teacher.tokenizer)
    return difference and f"has another vocabulary ({difference}). Choose a teacher of the student's family."


def template_mismatch(student: Chat, teacher: Chat) -> str:
    messages = EXCHANGE if student.template and teacher.template else EXCHANGE[:1]
    ours, theirs = (student.decode(chat.prompt_ids(messages)) for chat in (student, teacher))
    if ours == theirs:
        return ""
    return (
        "has another chat template, so it would judge prompts that it was never trained on.\n"
        f"  student: {ours!r:.300}\n  teacher: {theirs!r:.300}\n"
        "Set `model.chat_template` to the teacher's template, or `task.system_prompt` if only that differs."
    )


def stop_mismatch(student: Chat, teacher: Chat) -> str:
    """Compare the stop tokens. With another, the teacher would penalise every stop of the student's."""
    ours, theirs = (
        chat.tokenizer.eos_token_id if (id := chat.end_of_turn()) is None else id for chat in (student, teacher)
    )
    if ours == theirs:
        return ""
    return (
        f"ends a reply with {teacher.decode([theirs])!r}, and the student with {student.decode([ours])!r}. "
        "Give the student's tokenizer the teacher's `eos_token`."
    )
