"""Rendering chat templates, which come with a model and so run in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

from gputensor.core.errors import FormatError
from gputensor.models.source import import_extra

Messages: TypeAlias = Sequence[Mapping[str, str]]


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this does not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render(template: str, messages: Messages, special_tokens: Mapping[str, str]) -> str:
    """The conversation as the model expects it, up to where the assistant's answer starts."""
    sandbox = import_extra("jinja2.sandbox", "a chat template")
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    try:
        text: str = environment.from_string(template).render(
            messages=messages,
            tools=None,
            documents=None,
            add_generation_prompt=True,
            **special_tokens,
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise FormatError(f"the chat template failed: {' '.join(str(error).split())}") from None
    return text
