"""One episode of an agent runs here: its calls become requests to the sampler, and the completions become replies."""

import logging
import math
from asyncio import CancelledError
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from whyrl.envs import Environment, Message, Unscored
from whyrl.envs.agent import MAX_REFUSALS, Agent, AgentOutcome, AgentRun, hung_message
from whyrl.envs.endpoint.request import ChatRequest, Refusal
from whyrl.envs.endpoint.response import Choice, Reply
from whyrl.envs.endpoint.session import ChatCall
from whyrl.envs.tools import Schema
from whyrl.errors import InputError
from whyrl.rewards.math.extract import Truncated
from whyrl.trainer.inference.sampler import Completion, Request, derive_seed
from whyrl.trainer.rollout.conversations import Conversations, Prompt
from whyrl.trainer.rollout.episode import Stop
from whyrl.trainer.rollout.runner import MAX_CALLS, EpisodeRunner, fault_message


@dataclass(frozen=True)
class SampledCall:
    """A call that is within the budgets, with a request for each of its choices."""

    call: ChatCall
    prompt: Prompt
    requests: list[Request]


class AgentRunner:
    """This takes the place of an `EpisodeRunner`, and fills in its episode. Only one thread may tokenize at a time."""

    def __init__(self, runner: EpisodeRunner, agent: Agent) -> None:
        self.agent, self.config, self.episode, self.seed_key = agent, runner.config, runner.episode, runner.seed_key
        self.group_seed = runner.group_seed
        self.run: AgentRun | None = None
        self.conversations = Conversations(self.config.chat)
        self.tools: dict[str, Schema] = {}
        self.draws: Counter[int] = Counter()  # how often each prompt has been sampled from
        self.refusals = self.tokens = 0  # in a row; and in the whole episode
        self.limit: Stop | None = None  # the budget that it has run into
        self.last_reply, self.made_invalid_call = "", False
        self.is_parallel = False  # It has had several calls under way at once.

    def start(self, notify: Callable[[], None]) -> None:
        context = None if math.isinf(self.config.max_context) else int(self.config.max_context)
        try:
            self.run = AgentRun(self.agent, self.episode.problem, self.group_seed, context, notify)
        except Exception as error:
            self.fail(error)

    @property
    def has_ended(self) -> bool:
        run = self.run
        return not run or run.outcome.done() or self.refusals >= MAX_REFUSALS or run.is_hung(self.config.timeout)

    @property
    def has_waiting_calls(self) -> bool:
        return bool(self.run and self.run.session.has_waiting_calls)

    def take_calls(self) -> list[SampledCall]:
        """Refuse the waiting calls that are over a budget, and return the others."""
        waiting = self.run.session.take_calls() if self.run else []
        self.is_parallel |= len(waiting) > 1
        accepted: list[SampledCall] = []
        for call in waiting:
            try:
                accepted.append(self.accept(call, sum(len(each.requests) for each in accepted)))
            except Refusal as refusal:
                self.answer(call, refusal)
        return accepted

    def accept(self, call: ChatCall, reserved_turns: int) -> SampledCall:
        asked, limits = call.request, self.config.limits
        for name in asked.ignored:
            warn_of_ignored(self.agent.name, name)
        if (turns := len(self.conversations.turns) + reserved_turns + asked.n) > limits.max_turns:
            message = f"This would be turn {turns}, and `rollout.max_turns` is {limits.max_turns}."
            raise self.over_budget("turns", message, "max_turns_exceeded")
        if self.tokens >= limits.max_tokens:
            raise self.out_of_tokens()
        try:
            prompt = self.conversations.prompt(asked)
        except (InputError, TypeError, ValueError, RecursionError) as error:  # A tokenizer refuses half a surrogate.
            raise Refusal(f"The messages or tools cannot be tokenized: {error}", param="messages") from None
        if (room := self.config.max_context - len(prompt.ids)) < 1:
            message = (
                f"This model's maximum context length is {self.config.max_context:.0f} tokens, "
                f"and the messages have {len(prompt.ids)}."
            )
            raise self.over_budget("context", message, "context_length_exceeded")
        self.tools |= {tool["function"]["name"]: tool for tool in asked.tools}
        size = int(min(room, limits.max_tokens - self.tokens, asked.max_tokens or math.inf))
        kv_cache = prompt.parent.cache if prompt.parent else None
        request = Request(prompt.ids, 0, size, kv_cache, keep_cache=turns < limits.max_turns, stop=asked.stop)
        return SampledCall(call, prompt, [replace(request, seed=self.next_seed(prompt)) for _ in range(asked.n)])

    def next_seed(self, prompt: Prompt) -> int:
        """Seed a completion by its prompt, and not by its turn, since parallel calls may arrive in any order."""
        self.draws[key := derive_seed(prompt.ids)] += 1
        return derive_seed(*self.seed_key, key, self.draws[key])

    def over_budget(self, limit: Stop, message: str, code: str) -> Refusal:
        self.limit = limit if self.limit in (None, "context") else self.limit
        return Refusal(message, code)

    def out_of_tokens(self) -> Refusal:
        message = f"The episode has used up `rollout.max_tokens`, which is {self.config.limits.max_tokens}."
        return self.over_budget("length", message, "max_tokens_exceeded")

    def record(self, sampled: SampledCall, completions: list[Completion], version: int) -> None:
        """Answer a call. Calls that were sampled together share the token budget as if they had run in turn."""
        if self.tokens >= self.config.limits.max_tokens:
            self.answer(sampled.call, self.out_of_tokens())
            return
        self.limit = None if self.limit == "context" else self.limit  # The agent has shortened its history.
        pairs = zip(sampled.requests, completions, strict=True)
        choices = [self.record_choice(sampled, request.seed, completion, version) for request, completion in pairs]
        self.answer(sampled.call, Reply(choices, len(sampled.prompt.ids)))

    def record_choice(self, sampled: SampledCall, seed: int, completion: Completion, version: int) -> Choice:
        asked, prompt, limits = sampled.call.request, sampled.prompt, self.config.limits
        completion = shortened(completion, limits.max_tokens - self.tokens)
        self.tokens += (length := len(completion.ids))
        if not completion.stopped and self.tokens >= limits.max_tokens:
            self.limit = "length"
        elif not completion.stopped and len(prompt.ids) + length >= self.config.max_context:
            self.limit = self.limit or "context"
        if not length:
            return Choice({"role": "assistant", "content": ""}, "length")
        message, kept = self.read_reply(asked, prompt, completion, seed)
        self.conversations.add(prompt, completion, message, version, kept)
        self.episode.entropy += completion.entropy
        self.last_reply = "" if "tool_calls" in message else message["content"]
        reason = "tool_calls" if "tool_calls" in message else "stop" if completion.stopped else "length"
        pairs = zip(prompt.chat.without_stop(completion.ids), completion.logprobs, strict=False)
        logprobs = [(prompt.chat.decode([id]), logprob) for id, logprob in pairs] if asked.logprobs else []
        return Choice(message, reason, length, logprobs)

    def read_reply(self, asked: ChatRequest, prompt: Prompt, completion: Completion, seed: int) -> tuple[Message, int]:
        """Return a completion as a message, and how many of its tokens come before any stop string of the call's."""
        chat, ids, kept = prompt.chat, completion.ids, len(completion.ids)
        text = chat.decode(chat.without_stop(ids))
        if cuts := [text.index(stop) for stop in asked.stop if stop in text]:
            text = text[: min(cuts)]
            while not text.startswith(chat.decode(ids[:kept])):
                kept -= 1
            ids = ids[:kept] if chat.decode(ids[:kept]) == text else chat.encode(text)
        reader = self.config.chat if asked.max_calls == 0 else chat  # Without tools, a call is only text.
        message, calls = reader.parse_turn(ids, prompt.ids, make_calls=completion.stopped)
        self.made_invalid_call |= any(not call.name for call in calls)
        if not completion.stopped:
            message["content"] = Truncated(message["content"])
        if valid := [call for call in calls if call.name][: asked.max_calls or MAX_CALLS]:
            message["tool_calls"] = [
                {
                    "id": f"call_{derive_seed(seed, number):016x}",
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for number, call in enumerate(valid)
            ]
        return message, kept

    def answer(self, call: ChatCall, result: Reply | Refusal) -> None:
        assert self.run
        self.refusals = self.refusals + 1 if isinstance(result, Refusal) else 0
        self.run.answer(call, result)

    def finish(self) -> None:
        """Stop the agent if it is still running, and complete the episode."""
        if not (run := self.run):
            return
        is_done, episode, conversations = run.outcome.done(), self.episode, self.conversations.conversations
        self.close()
        episode.segments = [segment for each in conversations for segment in each.segments]
        episode.turns = [turn.length for each in conversations for turn in each.turns]
        episode.messages = [message for each in conversations for message in each.messages]
        episode.turn_rewards, episode.tools = [0.0] * len(episode.turns), list(self.tools.values())
        self.conversations = Conversations(self.config.chat)  # This frees the KV caches.
        episode.completion = episode.agent_answer = self.last_reply
        try:
            outcome = self.outcome(run, is_done)
        except (Exception, SystemExit, CancelledError) as error:
            self.fail(error)
            return
        episode.stop = self.limit or "stop"
        if outcome.answer is not None and outcome.answer != self.last_reply:
            answer = Truncated(outcome.answer) if episode.truncated else outcome.answer
            episode.completion = episode.agent_answer = answer
        if self.config.environment_scores:
            episode.rewards["correct"] = outcome.reward
        usual = Environment(episode.problem).behaviours(episode.messages) | {"invalid": self.made_invalid_call}
        episode.behaviours = {name: float(value or 0) for name, value in usual.items()} | outcome.behaviours
        episode.extra |= outcome.notes

    def outcome(self, run: AgentRun, is_done: bool) -> AgentOutcome:
        """Return what the agent gave. Running out of a budget is the model's doing, so it scores 0 if that ends it."""
        if not self.episode.segments and self.limit:
            raise Unscored(f"its first call is over `rollout.max_{'turns' if self.limit == 'turns' else 'context'}`")
        error = run.outcome.exception() if is_done and not run.outcome.cancelled() else None
        was_stopped = error is not None or self.refusals >= MAX_REFUSALS
        if self.limit and was_stopped and not isinstance(error, InputError | Unscored):
            return AgentOutcome(0.0)
        if not is_done:
            raise Unscored(
                f"{MAX_REFUSALS} calls in a row were refused" if was_stopped else hung_message(self.config.timeout)
            )
        outcome = run.outcome.result()
        if not self.episode.segments:
            raise Unscored(str(run.session.refusal or "it ended without a reply from the policy"))
        return outcome

    def fail(self, error: BaseException) -> None:
        self.episode.stop, self.episode.error = "fault", fault_message(self.agent.name, error)

    def close(self) -> None:
        run, self.run = self.run, None
        if run:
            run.close()


def shortened(completion: Completion, length: int) -> Completion:
    """Return the completion that a limit of `length` tokens would have given. Its entropy is estimated."""
    if (excess := len(completion.ids) - length) <= 0:
        return completion
    return Completion(
        ids=completion.ids[:length],
        logprobs=completion.logprobs[:length],
        entropy=completion.entropy * length / len(completion.ids),
        routes=None if completion.routes is None else completion.routes[:-excess],
        truncations=completion.truncations[:length],
    )


@cache
def warn_of_ignored(agent: str, parameter: str) -> None:
    logging.getLogger("whyrl").warning(
        "Warning: ignoring the `%s` in the calls of `%s`: the recipe decides how the policy is sampled.",
        parameter,
        agent,
    )
