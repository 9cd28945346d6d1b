"""One episode runs here: the model's turns go to the environment, and its responses come back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from whyrl.envs import Call, Environment, Message, Problem, Unscored
from whyrl.envs.agent import Agent
from whyrl.envs.environment import as_behaviours, as_notes, as_opening, as_response, as_score
from whyrl.envs.tools import Toolbox
from whyrl.envs.trl import TrlEnvironment, TrlFactory, new_toolbox
from whyrl.errors import InputError
from whyrl.files.user_code import describe
from whyrl.recipe.sections import RolloutConfig
from whyrl.rewards.deadline import Overdue, within
from whyrl.rewards.math.extract import Truncated
from whyrl.trainer.inference.sampler import Completion, Request, derive_seed
from whyrl.trainer.rollout.chat import Chat
from whyrl.trainer.rollout.episode import Episode, Segment, Stop, add_turn
from whyrl.trainer.rollout.tool_calls.format import tool_call_entry

MAX_CALLS = 16  # per turn
TOO_MANY_CALLS = Call("", result=f"Error: only the first {MAX_CALLS} calls of a turn are made.", error="invalid")


@dataclass(frozen=True)
class EpisodeConfig:
    """The settings that all the episodes of a rollout share."""

    new_environment: Callable[[Problem], Environment] | Agent
    chat: Chat
    limits: RolloutConfig
    max_context: float
    multi_turn: bool
    environment_scores: bool
    timeout: float = 0  # seconds for a call of the environment; 0 for one that has its own deadlines


class EpisodeRunner:
    """Runs one episode. Errors of the model or the environment become observations or stop reasons."""

    environment: Environment
    toolbox: Toolbox
    chat: Chat  # with this episode's tools
    messages: list[Message]
    context: list[int]  # what the next turn is sampled after

    def __init__(self, config: EpisodeConfig, problem: Problem, group: int, seed_key: tuple[object, ...]) -> None:
        self.config, self.seed_key = config, seed_key
        self.episode = Episode(problem, group, [])
        self.is_running = True
        self.group_seed = derive_seed(*seed_key[:-1])  # The key ends with the episode's number in its group.
        self.cache: Any = None

    def start(self) -> None:
        assert not isinstance(self.config.new_environment, Agent)
        with self.recording_errors():
            # Copy it: an environment that keeps its state in a column must not pass that to the next episode.
            problem = deepcopy(self.episode.problem) if self.config.multi_turn else self.episode.problem
            self.environment = within(self.config.timeout, partial(self.config.new_environment, problem))
            if isinstance(self.environment, TrlEnvironment):
                self.environment.seed, self.episode.environment = self.group_seed, self.environment
            limits = self.config.limits.tool_timeout, self.config.limits.max_tool_chars
            self.toolbox = within(self.config.timeout, partial(new_toolbox, self.environment, *limits))
            self.messages = as_opening(within(self.config.timeout, self.environment.start))

    def next_request(self) -> Request | None:
        """Return the next turn's request, or None at the end. This tokenizes, so only one thread may run it."""
        with self.recording_errors():
            if self.is_running and self.episode.segments:
                self.context = self.chat.next_prompt_ids(self.messages, self.episode.segments[-1].ids)
            elif self.is_running:
                self.chat = self.config.chat.with_tools(self.toolbox.schemas)
                self.messages = self.chat.conversation(self.messages)
                self.context = self.chat.prompt_ids(self.messages)
            if self.is_running and self.remaining_tokens() < 1:
                if not self.episode.segments:
                    raise Unscored(f"its opening, of {len(self.context):,} tokens, fills the context")
                self.end(self.limit_reached())
        if not self.is_running:
            return None
        turn = len(self.episode.turns)
        seed = derive_seed(*self.seed_key, turn) if turn else derive_seed(*self.seed_key)
        may_continue = self.config.multi_turn and turn + 1 < self.config.limits.max_turns
        return Request(self.context, seed, self.remaining_tokens(), self.cache, keep_cache=may_continue)

    def remaining_tokens(self) -> int:
        remaining = self.config.limits.max_tokens - sum(self.episode.turns)
        return int(min(remaining, self.config.max_context - len(self.context)))

    def limit_reached(self) -> Stop:
        return "length" if sum(self.episode.turns) >= self.config.limits.max_tokens else "context"

    def record_turn(self, completion: Completion, version: int) -> None:
        """Add the model's turn to the episode, and parse its tool calls."""
        add_turn(self.episode.segments, Segment.from_completion(self.context, completion, version))
        self.episode.turns.append(len(completion.ids))
        self.episode.entropy += completion.entropy
        self.cache, self.is_truncated = completion.cache, not completion.stopped
        if len(self.messages) > 1 and self.messages[-1]["role"] == "assistant" and len(self.episode.turns) == 1:
            message, calls = self.chat.parse_prefilled(self.messages, completion.ids, completion.stopped)
            self.messages = self.messages[:-1]
        else:
            message, calls = self.chat.parse_turn(completion.ids, self.context, make_calls=completion.stopped)
        if self.is_truncated:
            message["content"] = Truncated(message["content"])
        self.tool_calls = calls[:MAX_CALLS] + [TOO_MANY_CALLS] * (len(calls) > MAX_CALLS)
        earlier = sum(len(each.get("tool_calls", ())) for each in self.messages)
        if valid := [call for call in self.tool_calls if call.name]:
            message["tool_calls"] = [tool_call_entry(c.name, c.arguments, earlier + n) for n, c in enumerate(valid)]
        self.messages.append(message)
        self.episode.completion = message["content"]

    def step_environment(self) -> None:
        """Let the environment respond to the last turn, and end the episode if it is over."""
        environment = self.environment
        with self.recording_errors():
            answers = [] if self.is_truncated else self.run_tool_calls() or self.get_response()
            self.messages += answers
            if self.config.multi_turn:
                reward = as_score("turn_reward", self.call_environment(environment.turn_reward))
                self.episode.turn_rewards.append(reward or 0.0)
            if self.is_truncated:
                self.end(self.limit_reached())
            elif not answers or self.call_environment(environment.is_done):
                self.end("stop")
            elif len(self.episode.turns) >= self.config.limits.max_turns:
                self.end("turns")

    def run_tool_calls(self) -> list[Message]:
        ids = [call["id"] for call in self.messages[-1].get("tool_calls", ())]
        ordered = sorted(self.tool_calls, key=lambda call: not call.name)  # the malformed ones, which have no id, last
        return [
            {"role": "tool", "content": self.chat.escape_markup(call.result)}
            | ({"tool_call_id": ids[index], "name": call.name} if call.name else {})
            | ({"error": call.error} if call.error else {})
            for index, call in enumerate(map(self.toolbox.answer, ordered))
        ]

    def get_response(self) -> list[Message]:
        messages = as_response(self.call_environment(self.environment.respond))
        return [message | {"content": self.chat.escape_markup(message["content"])} for message in messages]

    def finish(self) -> None:
        episode = self.episode
        if self.config.multi_turn and episode.segments:
            episode.messages, episode.tools = self.transcript(), self.toolbox.schemas
        if self.config.multi_turn and episode.stop != "fault":
            with self.recording_errors():
                if self.config.environment_scores:
                    episode.rewards["correct"] = as_score("reward", self.call_environment(self.environment.reward))
                credit = as_score("partial_credit", self.call_environment(self.environment.partial_credit))
                episode.turn_rewards[-1] += credit or 0.0
                episode.behaviours = as_behaviours(self.call_environment(self.environment.behaviours))
        with self.recording_errors():
            episode.extra |= as_notes(getattr(getattr(self, "environment", None), "notes", {}))
        if episode.environment and episode.stop != "fault":
            episode.environment.release()
        self.close()

    def close(self) -> None:
        if (environment := vars(self).pop("environment", None)) is not None:
            with self.recording_errors():
                within(self.config.timeout, environment.close)

    def call_environment(self, method: Callable[[list[Message]], Any]) -> Any:
        return within(self.config.timeout, partial(method, self.transcript()))

    def transcript(self) -> list[Message]:
        """Return a copy of the messages, so that an environment cannot change what the model saw."""
        return [{key: deepcopy(m[key]) for key in m if key != "written"} for m in self.messages]

    def end(self, stop: Stop) -> None:
        self.episode.stop, self.is_running, self.cache = stop, False, None

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit, Overdue) as error:
            name = new.name if isinstance(new := self.config.new_environment, TrlFactory) else ""
            self.episode.error = self.episode.error or fault_message(name, error)
            self.end("fault")


def fault_message(name: str, error: BaseException) -> str:
    reason = str(error) if isinstance(error, Unscored | InputError | Overdue) else describe(error)
    return f"The environment {f'`{name}` ' if name else ''}failed: {reason}"
