"""A request has one id and one count, however many replicas it reaches."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from tests.fleet.rig import fresh_text, served_by
from tests.server.support import wait_until


def counts(fleet, name):
    families = text_string_to_metric_families(fleet.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return Counter({tuple(each.labels.values()): each.value for each in samples if each.name == name})


def test_the_router_and_its_replica_log_one_id(fleet):
    response = fleet.send("/v1/completions", prompt=fresh_text(), max_tokens=1)
    (request_id,) = response.headers.get_list("x-request-id")
    wait_until(lambda: fleet.log().count(f"id={request_id} ") == 2)
    lines = [line for line in fleet.log().splitlines() if request_id in line]
    replicas, routers = sorted(lines, key=lambda line: "replica=" in line)
    assert f"status=200 tenant=a replica={served_by(response)} " in routers
    assert f"prompt_tokens={response.json()['usage']['prompt_tokens']} " in replicas


def test_each_request_and_each_miss_is_counted_once(fleet):
    requests, misses = (counts(fleet, f"trunkline_{name}_total") for name in ("requests", "misses"))
    fleet.complete(fresh_text(), cache_salt="counted")
    fleet.post("/v1/prefixes", name="counted", prompt=fresh_text())  # goes to every replica
    fleet.http.delete("/v1/prefixes/counted")
    fleet.send("/v1/completions", key="wrong")  # goes to none
    assert counts(fleet, "trunkline_requests_total") - requests == {
        ("/metrics", "200"): 2,
        ("/v1/completions", "200"): 1,
        ("/v1/completions", "401"): 1,
        ("/v1/prefixes", "200"): 1,
        ("/v1/prefixes/{name}", "200"): 1,
    }
    assert counts(fleet, "trunkline_misses_total") - misses == {("new",): 1}
