from pathlib import Path

import pytest

from trunkline.errors import StartupError
from trunkline.frontend.flags import make_settings
from trunkline.settings import Settings, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("20GiB", 20 * 2**30),
        ("20 gb", 20 * 10**9),
        ("512M", 2**29),
        (" 1.5 KiB ", 1536),
        ("77", 77),
        ("9b", 9),
    ],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "lots", "-1GiB", "1 GiBs", "nan"])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(StartupError, match="not a size"):
        parse_size(text)


def test_flags_are_read_loosely():
    settings = make_settings(Path("model"), dtype="BFloat16", cache_size="2GiB", pin="~/a.txt", threads=None)
    assert settings == Settings(
        model="model", dtype="bfloat16", cache_size=2**31, pin=(Path.home() / "a.txt",)
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"dtype": "int4"}, "--dtype must be one of"),
        ({"threads": 0}, "--threads must be from 1"),
        ({"threads": "two"}, "threads must be an integer"),
        ({"cache_tokens": True}, "cache_tokens must be an integer"),
        ({"pin_budget": float("nan")}, "--pin-budget"),
        ({"page_size": 3}, "power of two"),
        ({"cache_size": 1000, "cache_tokens": 10}, "not both"),
        ({"extra_model": "a="}, "takes NAME=MODEL"),
        ({"extra_model": "prefix:a=b"}, "names a pin"),
        ({"extra_model": ["a=b", "A=c"]}, "to two models"),
        ({"extra_model": "Model=b"}, "which the first model has"),
        ({"api_key": ["team:"]}, "cannot be empty"),
        ({"api_key": ["a:key", "b:key"]}, "two tenants"),
    ],
)
def test_a_bad_flag_is_named(flags, cause):
    with pytest.raises(StartupError, match=cause):
        make_settings("model", **flags)


def test_a_team_is_one_tenant_and_a_bare_key_is_its_own_without_showing_it():
    settings = Settings(model="model", api_key=("team:first", "team:second", "secret"))
    tenants = settings.tenant_by_key()
    assert tenants["first"] == tenants["second"] == "team" != tenants["secret"]
    assert "secret" not in repr(settings) + repr(settings.tenants())
