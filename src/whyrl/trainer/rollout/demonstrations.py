"""A recorded conversation as the tokens that a model would have had to write, turn by turn."""

import json
from typing import TYPE_CHECKING

from whyrl.envs import Message
from whyrl.errors import InputError
from whyrl.trainer.rollout import reasoning
from whyrl.trainer.rollout.episode import Segment, add_turn
from whyrl.trainer.rollout.tool_calls.native import QUESTION, Native

if TYPE_CHECKING:
    from whyrl.trainer.rollout.chat import Chat


def demonstration(chat: "Chat", messages: list[Message]) -> list[Segment]:
    """Each assistant turn up to its stop, in the context that the model would get."""
    if not chat.calls and any("tool_calls" in message for message in messages):
        raise InputError("It calls tools, and none are described. Add a `tools` column, or set `task.env`.")
    messages = chat.conversation(messages)
    messages = [m | {"content": chat.defused(m["content"])} if m["role"] == "tool" else m for m in messages]
    if isinstance(chat.calls, Native):
        messages = chat.calls.adapted(messages)
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
    if not turns:
        raise InputError("There is no assistant reply to learn from.")
    segments: list[Segment] = []
    for turn in turns:
        before = messages[:turn]
        context = chat.next_prompt_ids(before, segments[-1].ids) if segments and chat.template else None
        reply = reply_ids(chat, before, messages[turn])
        # OLMo's template has one stop for the last turn, and another for the rest.
        if (
            turn != turns[-1]
            and reply[-1] not in chat.handovers
            and (stop := chat.after_reply(QUESTION)) in chat.stop_ids
        ):
            reply[-1] = stop
        add_turn(segments, Segment.of(context or chat.prompt_ids(before), reply, []))
    return segments


def reply_ids(chat: "Chat", before: list[Message], message: Message) -> list[int]:
    if chat.template is None:
        stop = chat.tokenizer.eos_token_id
        return [*chat.encode(message["content"]), min(chat.stop_ids) if stop is None else stop]
    said = message["content"] + json.dumps(message.get("tool_calls", []), ensure_ascii=False)
    if chat.stop_ids.intersection(chat.encode(said)):
        raise InputError("The reply holds a stop token. Remove it: the chat template adds its own.")
    context = chat.render(before, True)
    if isinstance(chat.calls, Native):
        reply = chat.encode(chat.calls.spelt(message, context))
        reply += [chat.calls.stop] if "tool_calls" in message else []
    elif (whole := chat.render([*before, message], False)).startswith(context):
        reply = chat.encode(whole[len(context) :])
    else:  # it rewrites a finished reply, so the reply is taken as the model would have to write it
        text = (chat.calls.present([*before, message])[-1] if chat.calls else message)["content"]
        reply = chat.encode(reasoning.continuation(context, text))
    end = next((index + 1 for index, id in enumerate(reply) if id in chat.stop_ids), None)
    if end is not None:
        return reply[:end]
    if (stop := chat.end_of_turn()) is None:
        raise InputError(
            "The chat template ends a reply with no stop token, so the model would never learn to stop. "
            "Set `model.chat_template` to one that writes it."
        )
    return [*reply, stop]
