import pytest
from typer.testing import CliRunner

from trunkline.cli import app
from trunkline.errors import StartupError


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--minutes", "0"),
        ("--minutes", "nan"),
        ("--minutes", "inf"),
        ("--data-size", "1kB"),
        ("--threads", "0"),
    ],
)
def test_a_bad_option_is_named_before_anything_is_written(tmp_path, option, value):
    arguments = ["train-eagle", "any/model", "--out", str(tmp_path / "out"), option, value]
    with pytest.raises(StartupError, match=option):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert not (tmp_path / "out").exists()
