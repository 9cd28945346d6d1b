"""One episode in progress: the model's turns go to the environment, and its answers come back.

Play episodes side by side: the sampler writes everybody's next turn, then all the environments answer at once.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from whyrl.envs import Call, Environment, Message, Problem, Unscored
from whyrl.envs.environment import as_behaviours, as_notes, as_opening, as_response, as_score
from whyrl.envs.tools import Toolbox
from whyrl.errors import InputError
from whyrl.files.user_code import describe
from whyrl.recipe.schema import RolloutConfig
from whyrl.rewards.deadline import Overdue, within
from whyrl.rewards.math.extract import Truncated
from whyrl.trainer.inference.sampler import Completion, Request, Sampler, derive_seed
from whyrl.trainer.rollout.chat import Chat
from whyrl.trainer.rollout.episode import Episode, Stop, add_turn

MAX_CALLS = 16  # in a turn
TOO_MANY = Call("", result=f"Error: only the first {MAX_CALLS} calls of a turn are made.", error="invalid")


@dataclass(frozen=True)
class EpisodeConfig:
    """What the episodes of a rollout have in common."""

    new_environment: Callable[[Problem], Environment]
    chat: Chat
    limits: RolloutConfig
    max_context: float
    multi_turn: bool
    environment_scores: bool
    timeout: float = 0  # seconds for a call of the environment; 0 for one that has its own deadlines


class EpisodeRunner:
    """Nothing that the model or the environment does raises here: it becomes an observation or a stop reason."""

    environment: Environment
    toolbox: Toolbox
    chat: Chat  # with this episode's tools
    messages: list[Message]
    context: list[int]  # what the next turn is sampled after

    def __init__(self, rules: EpisodeConfig, problem: Problem, group: int, place: tuple[object, ...]) -> None:
        self.rules, self.place = rules, place
        self.episode = Episode(problem, group, [])
        self.live = True
        self.cache: Any = None

    def begin(self) -> None:
        with self.faults_recorded():
            # Its own copy: an environment that keeps its state in a column must not hand it to the next episode.
            problem = deepcopy(self.episode.problem) if self.rules.multi_turn else self.episode.problem
            self.environment = within(self.rules.timeout, partial(self.rules.new_environment, problem))
            limits = self.rules.limits
            self.toolbox = Toolbox(
                within(self.rules.timeout, self.environment.tools), limits.tool_timeout, limits.max_tool_chars
            )
            self.messages = as_opening(within(self.rules.timeout, self.environment.start))

    def request(self) -> Request | None:
        """For the next turn; None once the episode is over. This tokenises, so it stays on the main thread."""
        with self.faults_recorded():
            if self.live and self.episode.segments:
                self.context = self.chat.next_prompt_ids(self.messages, self.episode.segments[-1].ids)
            elif self.live:
                self.chat = self.rules.chat.with_tools(self.toolbox.schemas)
                self.messages = self.chat.conversation(self.messages)
                self.context = self.chat.prompt_ids(self.messages)
            if self.live and self.room() < 1:
                if not self.episode.segments:
                    raise Unscored(f"its opening, of {len(self.context):,} tokens, fills the context")
                self.end(self.limit_reached())
        if not self.live:
            return None
        turn = len(self.episode.turns)
        seed = derive_seed(*self.place, turn) if turn else derive_seed(*self.place)
        may_go_on = self.rules.multi_turn and turn + 1 < self.rules.limits.max_turns
        return Request(self.context, seed, self.room(), self.cache, keep_cache=may_go_on)

    def room(self) -> int:
        unwritten = self.rules.limits.max_tokens - sum(self.episode.turns)
        return int(min(unwritten, self.rules.max_context - len(self.context)))

    def limit_reached(self) -> Stop:
        return "length" if sum(self.episode.turns) >= self.rules.limits.max_tokens else "context"

    def hear(self, completion: Completion, version: int) -> None:
        """Take down the model's turn."""
        add_turn(self.episode.segments, completion.after(self.context, version))
        self.episode.turns.append(len(completion.ids))
        self.episode.entropy += completion.entropy
        self.cache, self.is_cut_off = completion.cache, not completion.stopped
        if len(self.messages) > 1 and self.messages[-1]["role"] == "assistant" and len(self.episode.turns) == 1:
            message, self.calls = self.chat.read_continuation(self.messages, completion.ids, completion.stopped)
            self.messages = self.messages[:-1]
        else:
            message, self.calls = self.chat.read_turn(completion.ids, self.context, make_calls=completion.stopped)
        if self.is_cut_off:
            message["content"] = Truncated(message["content"])
        self.calls = self.calls[:MAX_CALLS] + [TOO_MANY] * (len(self.calls) > MAX_CALLS)
        earlier = sum(len(each.get("tool_calls", ())) for each in self.messages)
        if readable := [call for call in self.calls if call.name]:
            message["tool_calls"] = [as_tool_call(call, earlier + n) for n, call in enumerate(readable)]
        self.messages.append(message)
        self.episode.completion = message["content"]

    def act(self) -> None:
        """Let the environment answer that turn."""
        environment = self.environment
        with self.faults_recorded():
            answers = [] if self.is_cut_off else self.results() or self.response()
            self.messages += answers
            if self.rules.multi_turn:
                earned = as_score("turn_reward", self.ask(environment.turn_reward))
                self.episode.turn_rewards.append(earned or 0.0)
            if self.is_cut_off:
                self.end(self.limit_reached())
            elif not answers or self.ask(environment.is_done):
                self.end("stop")
            elif len(self.episode.turns) >= self.rules.limits.max_turns:
                self.end("turns")

    def results(self) -> list[Message]:
        ids = [call["id"] for call in self.messages[-1].get("tool_calls", ())]
        ordered = sorted(self.calls, key=lambda call: not call.name)  # the unreadable ones, which have no id, last
        return [
            {"role": "tool", "content": self.chat.defused(call.result)}
            | ({"tool_call_id": ids[index], "name": call.name} if call.name else {})
            | ({"error": call.error} if call.error else {})
            for index, call in enumerate(map(self.toolbox.answer, ordered))
        ]

    def response(self) -> list[Message]:
        messages = as_response(self.ask(self.environment.respond))
        return [message | {"content": self.chat.defused(message["content"])} for message in messages]

    def conclude(self) -> None:
        episode = self.episode
        if self.rules.multi_turn and episode.segments:
            episode.messages, episode.tools = self.transcript(), self.toolbox.schemas
        if self.rules.multi_turn and episode.stop != "fault":
            with self.faults_recorded():
                if self.rules.environment_scores:
                    episode.rewards["correct"] = as_score("reward", self.ask(self.environment.reward))
                credit = as_score("partial_credit", self.ask(self.environment.partial_credit))
                episode.turn_rewards[-1] += credit or 0.0
                episode.behaviours = as_behaviours(self.ask(self.environment.behaviours))
        with self.faults_recorded():
            episode.extra |= as_notes(getattr(getattr(self, "environment", None), "notes", {}))
        self.close()

    def close(self) -> None:
        if (environment := vars(self).pop("environment", None)) is not None:
            with self.faults_recorded():
                within(self.rules.timeout, environment.close)

    def ask(self, method: Callable[[list[Message]], Any]) -> Any:
        return within(self.rules.timeout, partial(method, self.transcript()))

    def transcript(self) -> list[Message]:
        """A copy, so that an environment cannot change what the model saw."""
        return [{key: deepcopy(m[key]) for key in m if key != "written"} for m in self.messages]

    def end(self, stop: Stop) -> None:
        self.episode.stop, self.live, self.cache = stop, False, None

    @contextmanager
    def faults_recorded(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit, Overdue) as error:
            reason = str(error) if isinstance(error, Unscored | InputError | Overdue) else describe(error)
            self.episode.error = self.episode.error or f"The environment failed: {reason}"
            self.end("fault")


def as_tool_call(call: Call, number: int) -> dict[str, Any]:
    # Mistral's templates insist on an id of nine characters.
    return {"id": f"call{number:05d}", "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def run_episodes(agents: Sequence[EpisodeRunner], rules: EpisodeConfig, sampler: Sampler, temperature: float) -> None:
    pool = ThreadPoolExecutor(rules.limits.tool_concurrency, "whyrl-environment")

    def each(work: Callable[[EpisodeRunner], None], among: Sequence[EpisodeRunner]) -> None:
        list((pool.map if rules.multi_turn else map)(work, among))

    try:
        each(EpisodeRunner.begin, agents)
        while waiting := {agent: request for agent in agents if (request := agent.request())}:
            longest = max(request.room or 0 for request in waiting.values())
            completions = sampler.sample(list(waiting.values()), longest, temperature)
            for agent, completion in zip(waiting, completions, strict=True):
                agent.hear(completion, sampler.version)
            each(EpisodeRunner.act, list(waiting))
        each(EpisodeRunner.conclude, agents)
    finally:  # a Ctrl-C must not wait for the tools, nor leave their sandboxes behind
        pool.shutdown(wait=False, cancel_futures=True)
        for agent in agents:
            agent.close()
