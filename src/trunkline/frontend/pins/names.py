"""The names of pins, and the two ways in which a request gives one."""

from collections.abc import Mapping
from typing import Any

from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.settings import MODEL_MARK

ANY_PIN_NAME = ft.string(1, 256)
_DOT_SEGMENTS = {".", ".."}


def _check_new_pin_name(value: Any, name: str) -> Any:
    if _DOT_SEGMENTS.intersection(ANY_PIN_NAME.check(value, name).split("/")):
        ft.refuse(name, "a name that a URL's path can hold, without '.' or '..' as a segment", value)
    return value


PIN_NAME = ft.FieldType(_check_new_pin_name, ANY_PIN_NAME.schema)


def read_pin_name(checked: Mapping[str, Any]) -> str | None:
    name: str | None = checked.get("prefix")
    if not (model := checked.get("model", "")).startswith(MODEL_MARK):
        return name
    in_model: str = ANY_PIN_NAME.check(model.removeprefix(MODEL_MARK), "model")
    if name not in (None, in_model):
        raise RequestError(f"prefix names the pin {name!r} and model names {in_model!r}: give one", "prefix")
    return in_model
