import pytest

from trunkline.errors import StartupError
from trunkline.origins import read_origins
from trunkline.settings import Settings

BOTH = {"https://a.example", "http://[::1]:3000"}


@pytest.mark.parametrize(
    ("entries", "origins"),
    [
        ([" HTTPS://A.Example:443/\r\n", "http://[::1]:3000/"], BOTH),
        (["https://a.example, http://[::1]:3000,"], BOTH),
        (['["https://a.example", "http://[::1]:3000"]'], BOTH),
        (['["https://a.example",', '"http://[::1]:3000"]'], BOTH),  # a variable is split at spaces
        (["[https://a.example,http://[::1]]"], {"https://a.example", "http://[::1]"}),  # unquoted by a shell
        (["http://a.example:80", "http://a.example:443"], {"http://a.example", "http://a.example:443"}),
        (["https://bücher.example"], {"https://xn--bcher-kva.example"}),
        (["tauri://localhost"], {"tauri://localhost"}),
        (['["*"]'], {"*"}),
        (["[]"], set()),
    ],
)
def test_origins_are_spelled_as_a_browser_sends_them(entries, origins):
    assert read_origins(entries) == origins


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("localhost:3000", "SCHEME://HOST"),
        ("a.example", "SCHEME://HOST"),
        ("https://a.example/app", "SCHEME://HOST"),
        ("https://a.example:99999", "SCHEME://HOST"),
        ("https://a..example", "SCHEME://HOST"),
        ("https://*.example", "no pattern"),
        ("null", "opened from a file"),
        ("file:///home/page.html", "opened from a file"),
    ],
)
def test_what_could_never_match_is_refused(entry, cause):
    with pytest.raises(StartupError, match=f"--allowed-origins .*{cause}"):
        Settings(model="m", allowed_origins=(entry,))
