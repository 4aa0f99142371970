"""A class as `response_format`. This module is imported only for one, since pydantic is slow to import."""

from dataclasses import replace
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from trunkline.errors import RequestError
from trunkline.llm.replies import Completion, ParseError


class ClassFormat:
    """Takes whatever pydantic can validate: a model, a dataclass, `list[Person]`."""

    def __init__(self, kind: Any) -> None:
        self._name = kind.__name__ if isinstance(kind, type) else str(kind)
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            schema = self._adapter.json_schema(schema_generator=_SchemaForSampling)
        except PydanticUserError as error:
            message = f"response_format {self._name} has no JSON schema: {error.message}"
            raise RequestError(message, "response_format") from None
        self.as_json = {"type": "json_schema", "json_schema": {"schema": schema}}

    def parse_each(self, choices: list[Completion]) -> ParseError | None:
        """Fills in `parsed` wherever it can, and returns the first failure."""
        failure = None
        for index, choice in enumerate(choices):
            try:
                choices[index] = replace(choice, parsed=self._parse(choice))
            except ParseError as error:
                failure = failure or error
        return failure

    def _parse(self, completion: Completion) -> Any:
        # Even if it is valid: 12 may have been the start of 125.
        if completion.finish_reason == "length":
            raise ParseError(
                f"the reply was cut short after {len(completion.token_ids)} tokens, so it is no whole "
                f"{self._name}: raise max_tokens, or limit the lengths of its strings and lists"
            )
        if completion.tool_calls:
            return None
        try:
            return self._adapter.validate_json(completion.text)
        except ValidationError as error:
            raise ParseError(f"the reply is not a valid {self._name}: {error}") from error


class _SchemaForSampling(GenerateJsonSchema):
    """A model may not make up keys that validation would only drop, and may repeat a set's items."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JsonSchemaValue:
        return _closed(super().typed_dict_schema(schema))

    def set_schema(self, schema: core_schema.SetSchema) -> JsonSchemaValue:
        return _with_repeats(super().set_schema(schema))

    def frozenset_schema(self, schema: core_schema.FrozenSetSchema) -> JsonSchemaValue:
        return _with_repeats(super().frozenset_schema(schema))


def _closed(schema: JsonSchemaValue) -> JsonSchemaValue:
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def _with_repeats(schema: JsonSchemaValue) -> JsonSchemaValue:
    del schema["uniqueItems"]  # no grammar can enforce it
    return schema
