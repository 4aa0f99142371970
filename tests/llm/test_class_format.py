import json
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from tests.llm.support import HI
from trunkline import ParseError, RequestError
from trunkline.llm.class_format import ClassFormat


class Colour(Enum):
    RED = "red"
    GREEN = "green"


@dataclass
class Pet:
    legs: Annotated[int, Field(ge=0, le=8)]


class Person(BaseModel):
    name: str = Field(alias="Name", pattern="^[a-z]{1,6}$")
    colours: set[Colour] = Field(max_length=3)
    pet: Pet


class Coin(BaseModel):
    side: Literal["heads", "tails"]

    @field_validator("side")
    @classmethod
    def wins(cls, side):
        if side == "tails":
            raise ValueError("tails loses")
        return side


def test_every_choice_is_an_instance_of_the_class(llm):
    reply = llm.chat(HI, response_format=Person, n=16, seed=0)
    assert reply.parsed == reply.choices[0].parsed
    for choice in reply.choices:
        written = json.loads(choice.text)
        assert list(written) == ["Name", "colours", "pet"]
        assert list(written["pet"]) == ["legs"]
        assert choice.parsed == Person(**written)
    assert llm.chat(HI, response_format={"type": "json_object"}, max_tokens=2).parsed is None


def test_items_and_streams_take_classes_too(llm):
    pets = Annotated[list[Pet], Field(min_length=2, max_length=2)]
    one, two = llm.generate(["x", "y"], options=[None, {"response_format": pets}], response_format=Pet)
    assert [type(each) for each in [one.parsed, *two.parsed]] == [Pet] * 3
    *_, last = llm.stream(HI, response_format=Person)
    assert last.reply.parsed == Person(**json.loads(last.reply.text))


def test_a_reply_that_is_cut_short_is_an_error_that_keeps_the_text(llm):
    with pytest.raises(ParseError, match="cut short after 3 tokens") as caught:
        llm.chat(HI, response_format=Person, max_tokens=3)
    assert (caught.value.reply.text, caught.value.reply.parsed) == ('{"N', None)
    stream = llm.stream(HI, response_format=Person, max_tokens=3)
    assert [next(stream).text for _ in range(3)] == ["{", '"', "N"]
    with pytest.raises(ParseError, match="cut short"):
        next(stream)
    options = [None, {"max_tokens": 1}]
    whole, cut = llm.generate(["x", "y"], options=options, response_format=Pet, return_exceptions=True)
    assert isinstance(whole.parsed, Pet)
    assert (type(cut), cut.item) == (ParseError, "prompts[1]")


def test_a_validators_refusal_keeps_the_choices_that_passed(llm):
    with pytest.raises(ParseError, match="tails loses") as caught:
        llm.chat(HI, response_format=Coin, n=16, seed=0, temperature=100)
    assert isinstance(caught.value.__cause__, ValidationError)
    parsed = {choice.text: choice.parsed for choice in caught.value.reply.choices}
    assert parsed == {'{"side": "heads"}': Coin(side="heads"), '{"side": "tails"}': None}


def test_a_class_that_allows_other_keys_keeps_them():
    class Open(BaseModel):
        model_config = ConfigDict(extra="allow")
        name: str

    assert ClassFormat(Open).as_json["json_schema"]["schema"]["additionalProperties"] is True


class Job(BaseModel):
    work: Callable[[], None]


@pytest.mark.parametrize("kind", [Job, ClassFormat])
def test_a_class_without_a_schema_is_refused(llm, kind):
    with pytest.raises(RequestError, match=f"response_format {kind.__name__} has no JSON schema"):
        llm.chat(HI, response_format=kind)
