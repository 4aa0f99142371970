import pytest

from trunkline.errors import StartupError

KUBERNETES = {
    "TRUNKLINE_PORT": "tcp://10.96.0.7:8000",
    "TRUNKLINE_SERVICE_HOST": "10.96.0.7",
    "TRUNKLINE_SERVICE_PORT": "8000",
    "TRUNKLINE_SERVICE_PORT_HTTP": "8000",
    "TRUNKLINE_PORT_8000_TCP": "tcp://10.96.0.7:8000",
    "TRUNKLINE_PORT_8000_TCP_ADDR": "10.96.0.7",
    "TRUNKLINE_PORT_8000_TCP_PORT": "8000",
    "TRUNKLINE_PORT_8000_TCP_PROTO": "tcp",
    "TRUNKLINE_STORE_PORT": "tcp://10.96.0.8:6379",
    "TRUNKLINE_STORE_SERVICE_HOST": "10.96.0.8",
}


@pytest.mark.parametrize("command", ["serve", "fleet"])
@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("TRUNKLINE_APIKEY", "TRUNKLINE_API_KEY"),
        ("TRUNKLINE_API_KEYS", "TRUNKLINE_API_KEY"),
        ("TRUNKLINE_KEY", "TRUNKLINE_API_KEY"),
        ("trunkline_api_key", "TRUNKLINE_API_KEY"),
        ("TRUNKLINE_DISKCACHE", "TRUNKLINE_DISK_CACHE"),
    ],
)
def test_an_unknown_variable_is_refused_without_its_value(start, command, name, nearest):
    with pytest.raises(StartupError, match=f"{name},.* {nearest}$") as caught:
        start(command, {name: "secret"})
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("command", ["serve", "fleet"])
@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_key_starts_no_open_server(start, command, blank):
    with pytest.raises(StartupError, match="TRUNKLINE_API_KEY is blank"):
        start(command, {"TRUNKLINE_API_KEY": blank})
    assert list(start(command, {}, "--api-key", "given").tenant_by_key()) == ["given"]


def test_what_kubernetes_sets_for_a_service_is_no_setting(start):
    settings = start("serve", KUBERNETES | {"TRUNKLINE_MAX_QUEUE": "3"})
    assert (settings.port, settings.max_queue) == (8000, 3)
    assert start("serve", {"TRUNKLINE_PORT": "9000"}).port == 9000
