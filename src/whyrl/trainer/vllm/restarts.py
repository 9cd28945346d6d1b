"""The servers that whyrl has started are started again when they are lost, a limited number of times."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from whyrl.errors import InputError
from whyrl.trainer.vllm.launch import wait_for_servers
from whyrl.trainer.vllm.process import VllmProcess
from whyrl.trainer.vllm.server import VllmServer, warn

MAX_RESTARTS = 5  # Each server gets this many in a run.


@dataclass
class Restarts:
    left: Counter[VllmServer] = field(default_factory=Counter)
    starting: dict[VllmServer, VllmProcess] = field(default_factory=dict)  # These have not yet rejoined.

    def allow(self, servers: Sequence[VllmServer]) -> None:
        self.left.update(dict.fromkeys(servers, MAX_RESTARTS))

    def due(self) -> dict[VllmServer, VllmProcess]:
        """Return the dead servers that may be started again, unless they are starting already."""
        return {
            server: server.process
            for server, left in self.left.items()
            if left and server.dead_reason and server.process
            if not (server in self.starting and server.process.is_running)
        }

    def is_any_possible(self) -> bool:
        return bool(self.due()) or any(process.is_running for process in self.starting.values())

    def start(self) -> list[VllmServer]:
        """Start the servers that are due, and return them. They stay marked as dead until a sync readmits them."""
        due = self.due()
        for server, process in due.items():
            warn(f"{server.describe_failure().rstrip('.')}. It is being restarted.")
            process.stop()
            process.start()
            self.left[server] -= 1
        self.starting |= due
        return list(due)

    def wait(self) -> None:
        for server, process in self.starting.items():
            try:
                wait_for_servers({server: process}, server.timeout)
            except InputError:
                process.stop()
                server.dead_reason = "did not start again"
