"""An agent sends its whole history with each call. This finds the earlier turn that a history continues.

A history that extends an earlier call keeps that call's sampled tokens. Any other begins a new conversation, in which
earlier replies are only context. So each sampled token is trained once, in the context in which it was sampled.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from whyrl.envs import Message
from whyrl.envs.endpoint.request import ChatRequest
from whyrl.envs.transcript import NEW_CONVERSATION
from whyrl.trainer.inference.sampler import Completion
from whyrl.trainer.rollout.chat import Chat
from whyrl.trainer.rollout.episode import Segment, add_turn

MessageKey = tuple[str, str, str]


@dataclass(eq=False)
class Conversation:
    """These turns each continue the one before. There are several segments if a template or stop string cuts one."""

    messages: list[Message]  # The transcript shows these.
    segments: list[Segment] = field(default_factory=list)
    turns: list["SampledTurn"] = field(default_factory=list)


@dataclass(eq=False)
class SampledTurn:
    conversation: Conversation
    chat: Chat
    keys: list[MessageKey]  # of its history and its reply
    reply: Message
    ids: list[int]  # its prompt and its completion
    length: int
    prefixes: list[tuple[str, list[int]]]  # A later prompt that begins with one of these texts takes its tokens.
    cache: Any
    is_continued: bool = False


@dataclass(frozen=True)
class Prompt:
    chat: Chat
    messages: list[Message]
    keys: list[MessageKey]
    ids: list[int]
    parent: SampledTurn | None


class Conversations:
    """This holds the conversations of one episode, in the order in which they began."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.conversations: list[Conversation] = []
        self.turns: list[SampledTurn] = []
        self.shown_results: set[tuple[Any, str]] = set()

    def prompt(self, request: ChatRequest) -> Prompt:
        chat = self.chat.with_tools(escape_texts(self.chat.escape_special_tokens, request.tools))
        keys = list(map(message_key, request.messages))
        messages, parent = [escaped(chat, message) for message in request.messages], None
        # Of turns that are alike, one that nothing continues yet comes last, and so is the parent.
        for turn in reversed(sorted(self.turns, key=lambda turn: (-len(turn.keys), turn.is_continued))):  # noqa: C413
            if keys[: len(turn.keys)] == turn.keys:
                position, parent = len(turn.keys) - 1, turn
                messages[position] = request.messages[position] | {"written": turn.reply["written"]}
        ids = self.continued_ids(chat, messages, parent)
        if ids is None:
            ids, source = self.ids_by_text(chat, chat.render(messages, True))
            parent = source if source and (not parent or len(parent.keys) < len(source.keys)) else parent
        if parent:
            parent.is_continued = True
        return Prompt(chat, messages, keys, ids, parent)

    def continued_ids(self, chat: Chat, messages: list[Message], parent: SampledTurn | None) -> list[int] | None:
        """Return the prompt's tokens if it follows a finished turn that the template keeps, and None otherwise."""
        if not parent or parent.chat is not chat or parent.ids[-1] not in chat.stop_ids:
            return None
        if any(message["role"] == "assistant" for message in messages[len(parent.keys) :]):
            return None
        ids = chat.next_prompt_ids(messages, parent.ids)
        return ids if ids[: len(parent.ids) - 1] == parent.ids[:-1] else None

    def ids_by_text(self, chat: Chat, text: str) -> tuple[list[int], SampledTurn | None]:
        """Tokenize a prompt, with the sampled tokens of the longest earlier turn that it begins with, if any."""
        fresh = chat.encode(text)
        known = [(start, ids, turn) for turn in self.turns for start, ids in turn.prefixes if text.startswith(start)]
        for start, ids, turn in sorted(known, key=lambda each: (-len(each[0]), each[2].is_continued)):
            joined = ids + chat.encode(text[len(start) :])
            if len(joined) > len(ids) and chat.decode(joined) == chat.decode(fresh):  # A tokenizer may add a space.
                return joined, turn
        return fresh, None

    def add(self, prompt: Prompt, completion: Completion, reply: Message, version: int, kept: int) -> None:
        """Record a turn. Its reply has the text of the first `kept` tokens, if a stop string cut off the rest."""
        parent = prompt.parent
        if parent and parent.conversation.turns[-1] is parent:
            conversation, parent.cache = parent.conversation, None
            conversation.messages += self.shown(prompt.messages[len(parent.keys) :])
        else:
            conversation = Conversation(self.opening(prompt))
            self.conversations.append(conversation)
        segment = Segment.from_completion(prompt.ids, completion, version)
        add_turn(conversation.segments, segment)
        conversation.messages.append({key: value for key, value in reply.items() if key != "written"})
        starts = [segment.ids[: len(prompt.ids) + count] for count in {len(completion.ids), kept}]
        prefixes = [(prompt.chat.decode(ids), ids) for ids in starts]
        keys = [*prompt.keys, message_key(reply)]
        turn = SampledTurn(
            conversation, prompt.chat, keys, reply, segment.ids, len(completion.ids), prefixes, completion.cache
        )
        conversation.turns.append(turn)
        self.turns.append(turn)

    def opening(self, prompt: Prompt) -> list[Message]:
        """Return what the transcript shows before a conversation's first turn."""
        if not self.conversations:
            return [dict(message) for message in prompt.messages]
        overlaps = [shared_length(prompt.keys, each.turns[-1].keys) for each in self.conversations]
        number, shared = len(overlaps) + 1, max(overlaps)
        heading = f"Conversation {number} begins here"
        if shared:
            first = "the first message" if shared == 1 else f"the first {shared} messages"
            heading += f", after {first} of conversation {overlaps.index(shared) + 1}"
        marker = {"role": "system", "content": f"[{heading}.]", NEW_CONVERSATION: number}
        return [marker, *self.shown(prompt.messages[shared:])]

    def shown(self, messages: list[Message]) -> list[Message]:
        """Quote the replies and the repeated results in a context, which readers would count as turns and calls."""
        shown = []
        for message in messages:
            result = (message.get("tool_call_id"), message["content"])
            if message["role"] == "assistant" or (message["role"] == "tool" and result in self.shown_results):
                made = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
                text = "\n".join(filter(None, [f"[{message['role']}, as context]", message["content"], *made]))
                message = {"role": "user", "content": text}
            elif message["role"] == "tool" and result[0]:
                self.shown_results.add(result)
            shown.append(message)
        return shown


def message_key(message: Message) -> MessageKey:
    """Return what identifies a message. The ids of calls are left out, since some clients replace them."""
    made = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message["content"], json.dumps(made, sort_keys=True)


def escaped(chat: Chat, message: Message) -> Message:
    """Keep a message from forging a turn. An agent's own text may name the template's tags, and a result may not."""
    escape = chat.escape_markup if message["role"] == "tool" else chat.escape_special_tokens
    return message | {key: escape_texts(escape, message[key]) for key in ("content", "tool_calls") if key in message}


def escape_texts(escape: Callable[[str], str], value: Any) -> Any:
    """Escape every text in nested JSON values, including the keys."""
    if isinstance(value, dict):
        return {escape(key): escape_texts(escape, item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_texts(escape, item) for item in value]
    return escape(value) if isinstance(value, str) else value


def shared_length(first: list[MessageKey], second: list[MessageKey]) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (one, other) in enumerate(pairs) if one != other), len(pairs))
