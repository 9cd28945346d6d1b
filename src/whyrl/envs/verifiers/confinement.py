"""Keep verifiers on this machine, and keep what a model wrote in the sandbox.

The settings are checked before anything runs. A task set's code can still build a runtime or a client of its own, so
the library's constructors are replaced as well. They are private to it, which is why its version is pinned.
"""

from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import verifiers.v1 as vf
from pydantic import BaseModel
from verifiers.v1 import runtimes
from verifiers.v1.clients import BaseClientConfig
from verifiers.v1.clients import base as base_client
from verifiers.v1.clients import eval as eval_client
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.retries import RetryConfig
from verifiers.v1.harnesses.bash import BashHarness
from verifiers.v1.mcp import launch

from whyrl.envs.environment import Unscored
from whyrl.envs.sandbox import Sandbox
from whyrl.envs.sandbox.backend import WORK_DIR
from whyrl.envs.verifiers.runtime import HostConfig, HostRuntime, SandboxRuntime
from whyrl.errors import InputError


@dataclass(frozen=True)
class Permissions:
    addresses: Collection[str] = ()  # Clients may call these base URLs.
    host_tools: bool = False


permissions: ContextVar[Permissions] = ContextVar("permissions", default=Permissions())  # noqa: B039 (it is frozen)


@cache
def confine() -> None:
    """From now on in this process, every runtime is the sandbox, and a client calls only a permitted address."""
    build_client = base_client.build_async_httpx

    def runtime_class(config: Any) -> type:
        return HostRuntime if isinstance(config, HostConfig) else SandboxRuntime

    def tool_server_runtime(config: Any) -> Any:
        is_host = config.type == "subprocess" and permissions.get().host_tools
        return runtimes.provision_runtime(HostConfig(**dict(config)) if is_host else config)

    def permitted_client(config: BaseClientConfig) -> Any:
        require_named(config, permissions.get().addresses)
        return build_client(config)

    runtimes._runtime_cls, launch.provision_runtime = runtime_class, tool_server_runtime
    base_client.build_async_httpx = eval_client.build_async_httpx = permitted_client


def with_sandbox(config: vf.EnvConfig) -> vf.EnvConfig:
    """Give every role the sandbox. It is declared as a container, since it serves the tasks that ask for one.

    The policy's role is not retried, since a failed attempt's tokens would be trained with the next one's reward.
    """
    roles = {}
    for name, role in agent_config_fields(config).items():
        retries = role.retries if role.client else RetryConfig()
        roles[name] = role.model_copy(update={"runtime": runtimes.DockerConfig(workdir=WORK_DIR), "retries": retries})
    return config.model_copy(update=roles)


def check_environment(environment: vf.Env, allowed: Permissions) -> None:
    for client in clients_in(environment.config):
        require_named(client, allowed.addresses)
    for role, harness in environment.config.agent_harnesses().items():
        check_harness(role, vf.load_harness(harness))
    taskset = environment.taskset
    check_toolsets([*taskset.toolsets(taskset.config), *taskset.task_type().toolsets(taskset.config.task)], allowed)


def check_task(task: vf.Task, allowed: Permissions) -> None:
    data = task.data
    needs = {
        "the image": data.image,
        "the user": data.agent_user,
        "the folder": data.workdir != WORK_DIR and data.workdir,
    }
    for what, value in needs.items():
        if value:
            raise InputError(f"Its task {data.idx} needs {what} `{value}`, which whyrl's sandbox does not provide.")
    for client in clients_in(task.config):
        require_named(client, allowed.addresses)
    check_toolsets(task.toolsets(task.config), allowed)


def check_harness(role: str, harness: vf.Harness) -> None:
    if harness.NEEDS_CONTAINER or (harness.EXECUTES_CODE and not isinstance(harness, BashHarness)):
        raise InputError(
            f"Its harness `{harness.config.id}` runs a model's commands in a program that whyrl cannot sandbox. "
            f"Set `task.env_config.{role}.harness.id` to `bash` or `null`."
        )
    if getattr(harness.config, "search", False):
        raise InputError("The `search` tool of its harness would send the model's queries to a service. Turn it off.")
    if harness.EXECUTES_CODE:
        try:
            Sandbox().close()
        except Unscored as error:
            raise InputError(str(error)) from None


def check_toolsets(toolsets: Iterable[Any], allowed: Permissions) -> None:
    for toolset in toolsets:
        name, config = type(toolset).__name__, toolset.config
        if config.url:
            if config.url not in allowed.addresses:
                raise InputError(f"Its tools `{name}` are at {config.url}. To call that, name it in `task.env_config`.")
        elif config.runtime.type != "subprocess" or getattr(config, "colocated", False):
            raise InputError(
                f"Its tools `{name}` ask for an isolated runtime, and a tool server cannot run in whyrl's sandbox, "
                "which has no network."
            )
        elif not allowed.host_tools:
            raise InputError(
                f"Its tools `{name}` would run outside the sandbox, on arguments that the model wrote. Read them, and "
                "if none runs code or commands, set `task.host_tools = true`."
            )


def require_named(client: BaseClientConfig, addresses: Collection[str]) -> None:
    if client.base_url not in addresses:
        raise InputError(
            f"Its {type(client).__name__} would call {client.base_url}, which the recipe does not name. "
            "Give that client a `base_url` in `task.env_config`, such as that of a local server."
        )


def clients_in(value: Any) -> Iterator[BaseClientConfig]:
    """Yield the judges and other clients in a configuration, at any depth."""
    if isinstance(value, BaseClientConfig):
        yield value
    elif isinstance(value, BaseModel | dict):
        yield from clients_in(list(dict(value).values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from clients_in(item)


def addresses_in(settings: Any) -> Iterator[str]:
    """Yield the addresses that the recipe's settings name, at any depth."""
    if isinstance(settings, str) and settings.startswith(("http://", "https://")):
        yield settings
    elif isinstance(settings, dict | list):
        for item in settings.values() if isinstance(settings, dict) else settings:
            yield from addresses_in(item)
