"""OpenAI's Responses route, without stored state, and the fields that it reads."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from fastapi import APIRouter, Response

from trunkline.errors import RequestError
from trunkline.frontend.conversation import CACHE_CONTROL, MAX_MESSAGES, content_of, read_conversation
from trunkline.frontend.fields import (
    BOOLEAN,
    OBJECT,
    STRING,
    Kind,
    converted,
    list_of,
    one_of,
    record,
    string_or,
    unsupported,
    variant,
)
from trunkline.frontend.prepare import Job
from trunkline.frontend.request import OPTION_FIELDS, SHARED_OPTION_FIELDS, Options, Request
from trunkline.frontend.tools import FUNCTION_FIELDS, HOLDS_SCHEMA, MAX_TOOLS, TOOL_NAME, response_format
from trunkline.server.openai import RETENTION_FIELDS, read_retention
from trunkline.server.responses_replies import ResponseWriter
from trunkline.server.service import Authorized, takes
from trunkline.text.calls import Call

router = APIRouter(tags=["OpenAI"])

_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
_ECHOED_DEFAULTS = {"parallel_tool_calls": True, "tool_choice": "auto"}


def _refuse_state(value: Any, name: str) -> NoReturn:
    advice = "this server stores no responses, so send the whole conversation as input"
    raise RequestError(f"{name} is not supported: {advice}", name)


def _texts(*types: str) -> Kind:
    fields = {"type": one_of(*types), "text": STRING, "cache_control": CACHE_CONTROL}
    return content_of(record(fields, ["text"]))


_TEXTS = _texts("input_text", "output_text", "text")
_ITEM = variant(
    "type",
    {
        "message": record(
            {"role": one_of("system", "developer", "user", "assistant"), "content": _TEXTS},
            ["role", "content"],
        ),
        "reasoning": record({"type": STRING, "content": _texts("reasoning_text", "text")}),
        "function_call": record(
            dict.fromkeys(["type", "call_id", "namespace", "name", "arguments"], STRING), ["call_id", "name"]
        ),
        "function_call_output": record(
            {"type": STRING, "call_id": STRING, "output": _TEXTS}, ["call_id", "output"]
        ),
        "item_reference": Kind(_refuse_state, None),
    },
    default="message",
)
_FUNCTION = record({"type": one_of("function"), **FUNCTION_FIELDS}, ["name"])
_NAMESPACE = record({"name": TOOL_NAME, "tools": list_of(_FUNCTION, 0, MAX_TOOLS)}, ["name", "tools"])
_TYPED = record({"type": STRING}, ["type"])


def _check_tool(value: Any, name: str) -> list[dict[str, Any]]:
    """The functions that one entry of `tools` holds: none if OpenAI would host it."""
    kind = _TYPED.check(value, name)["type"]
    if kind == "namespace":
        group = _NAMESPACE.check(value, name)
        return [{**tool, "namespace": group["name"]} for tool in group["tools"]]
    return [_FUNCTION.check(value, name)] if kind in ("function", "custom") else []


_BODY = record(
    {
        "model": STRING,
        **dict.fromkeys(["previous_response_id", "conversation", "prompt"], Kind(_refuse_state, None)),
        "input": string_or(
            converted(STRING, lambda text: [{"role": "user", "content": [{"text": text}]}]),
            list_of(_ITEM, 1, MAX_MESSAGES),
        ),
        "instructions": STRING,
        "tools": list_of(Kind(_check_tool, _FUNCTION.schema), 0, MAX_TOOLS),
        "tool_choice": string_or(
            one_of("none", "auto", "required"),
            record({"type": one_of("function"), "namespace": STRING, "name": STRING}, ["name"]),
        ),
        "parallel_tool_calls": BOOLEAN,
        "reasoning": record({"effort": STRING}),
        "text": record({"format": response_format(HOLDS_SCHEMA)}),
        "max_output_tokens": OPTION_FIELDS["max_tokens"],
        "metadata": OBJECT,
        "stream": BOOLEAN,
        "chat_template_kwargs": OBJECT,
        **RETENTION_FIELDS,
        **SHARED_OPTION_FIELDS,
        "background": unsupported(False),
        "top_logprobs": unsupported(0),
    },
    required=["input"],
)


@router.post("/v1/responses", openapi_extra=takes(_BODY))
async def create_response(call: Authorized) -> Response:
    """Answers a conversation that is sent whole."""

    def read(body: Any) -> tuple[ResponseWriter, Job, dict[str, Any]]:
        fields = _BODY.check(body, "")
        groups = fields.get("tools", [])
        echoed = {
            **{name: body.get(name) for name in _ECHOED},
            **{name: fields.get(name, default) for name, default in _ECHOED_DEFAULTS.items()},
            "tools": [body["tools"][index] for index, group in enumerate(groups) if group],
        }
        namespaces = {
            _name(tool): tool["namespace"] for group in groups for tool in group if "namespace" in tool
        }
        job = call.service.frontend.preparer.prepare(_read_request(fields, call.tenant))
        return ResponseWriter(call.service.model_name, echoed, namespaces), job, fields

    writer, job, fields = await call.translate(read)
    return writer.reply(call, job, fields)


def _read_request(fields: Mapping[str, Any], tenant: str) -> Request:
    choice = fields.get("tool_choice", "auto")
    conversation = read_conversation(
        {
            **fields,
            "messages": _translate_input(fields),
            "tools": list(_translate_tools(fields.get("tools", []))),
            "tool_choice": choice if isinstance(choice, str) else {"name": _name(choice)},
            "reasoning_effort": fields.get("reasoning", {}).get("effort"),
            "separate_reasoning": True,
        }
    )
    options = {
        **read_retention(fields),
        **fields,
        "max_tokens": fields.get("max_output_tokens"),
        "response_format": fields.get("text", {}).get("format"),
    }
    return Request(conversation, Options.pick(options), tenant, "input", "text.format")


def _translate_input(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Reasoning, text and calls that follow one another are one turn of the assistant's."""
    messages: list[dict[str, Any]] = []
    if instructions := fields.get("instructions"):
        messages.append({"role": "system", "content": [{"text": instructions}], "source": "instructions"})
    for index, item in enumerate(fields["input"]):
        kind, source = item.get("type"), f"input[{index}]"
        if kind == "function_call_output":
            result = {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
            messages.append({**result, "source": source})
            continue
        if item.get("role", "assistant") != "assistant":
            messages.append({**item, "source": source})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": [], "source": source})
        turn = messages[-1]
        if kind == "function_call":
            turn["tool_calls"].append(Call(item["call_id"], _name(item), item.get("arguments") or "{}"))
        elif kind != "reasoning":
            turn["content"] += item["content"]
        elif thought := "".join(part["text"] for part in item.get("content", [])):
            turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
    return messages


def _translate_tools(groups: list[list[dict[str, Any]]]) -> Iterator[dict[str, Any]]:
    for index, group in enumerate(groups):
        for tool in group:
            function = {key: tool[key] for key in FUNCTION_FIELDS if key in tool} | {"name": _name(tool)}
            yield {"function": function, "source": f"tools[{index}]"}


def _name(function: Mapping[str, str]) -> str:
    return ".".join(function[key] for key in ("namespace", "name") if function.get(key))
