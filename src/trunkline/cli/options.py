"""Gives a command the flags that `Settings` declares, and reads them back."""

import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from inspect import Parameter
from typing import Annotated, Any, TypeVar

import typer

from trunkline.cli.environment import variable
from trunkline.errors import StartupError
from trunkline.frontend.flags import make_settings
from trunkline.logs.setup import log_as_server
from trunkline.settings import FLAGS, Flag, Settings

_Command = TypeVar("_Command", bound=Callable[..., None])


def with_parameters(parameters: Iterable[Parameter]) -> Callable[[_Command], _Command]:
    """Shows typer these parameters in place of a command's `**keywords`."""

    def decorate(command: _Command) -> _Command:
        *own, _ = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*own, *parameters])  # type: ignore[attr-defined]
        return command

    return decorate


def with_flags(*flags: Flag) -> Callable[[_Command], _Command]:
    return with_parameters([_parameter(flag) for flag in flags])


def given_values(context: Any) -> dict[str, Any]:
    """Each setting of a command, or None if neither its flag nor its variable is set."""
    return {
        name: None if context.get_parameter_source(name).name == "DEFAULT" else value
        for name, value in context.params.items()
        if name in FLAGS
    }


def read_settings(context: Any, **more: Any) -> Settings:
    values = given_values(context) | more
    # A secret that failed to load leaves its variable blank, which the parser takes for unset.
    if "api_key" in values and not values["api_key"] and (name := variable("api_key")) in os.environ:
        raise StartupError(f"{name} is blank: give it a key, or unset it to serve without keys")
    return make_settings(**values)


def start_log(settings: Settings) -> Settings:
    """Returns the settings with a server's default level, which its engines then follow."""
    settings = replace(settings, log_level=settings.log_level or "info")
    log_as_server(settings)
    return settings


def _parameter(flag: Flag) -> Parameter:
    text = f"Repeatable. {flag.help}" if flag.repeatable else flag.help
    if flag.shown:
        text += f" Default: {flag.shown}."
    details: dict[str, Any] = {"metavar": "|".join(flag.choices) or flag.metavar, "help": text}
    if flag.name == "model":
        declaration = typer.Argument(envvar=variable(flag.name), **details)
    else:
        declaration = typer.Option(flag.option, envvar=variable(flag.name), show_envvar=False, **details)
    kind: Any = str if flag.parse else flag.value_type
    annotation = Annotated[list[kind] if flag.repeatable else kind, declaration]  # type: ignore[valid-type]
    default = None if flag.shown or flag.repeatable or flag.name == "model" else flag.default
    return Parameter(flag.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
