import json
import random

from tests.fleet.rig import fresh_text, user
from trunkline.fleet.affinity import HASH_BYTES, Affinity, Signature, body_signature
from trunkline.fleet.balancer import Balancer
from trunkline.fleet.metrics import FleetMetrics
from trunkline.fleet.replica import Replica


def sign(tenant="", **body):
    return body_signature(tenant, json.dumps(body).encode())


def ready_balancer(count):
    replicas = [Replica(f"http://127.0.0.1:{port}", has_keys=False) for port in range(1, count + 1)]
    for replica in replicas:
        replica.is_ready = True
    return Balancer(replicas)


def place(balancer, signature):
    replica = balancer.choose(balancer.replicas, signature)
    balancer.note_sent(replica, signature)
    return replica


def test_the_longest_match_is_that_of_a_search_through_everything():
    rng, affinity, sent = random.Random(0), Affinity(), []
    for _ in range(400):
        hashes = bytes(rng.choices(b"\x00\x01", k=HASH_BYTES * rng.randrange(1, 9)))
        sizes = range(len(hashes) + 1)
        expected = (
            max((n for n in sizes if any(each.startswith(hashes[:n]) for each in sent)), default=0)
            // HASH_BYTES
        )
        assert affinity.shared_blocks("replica", Signature(("", ""), hashes)) == expected
        affinity.remember("replica", Signature(("", ""), hashes))
        sent.append(hashes)


def test_the_oldest_prompts_are_forgotten_first():
    affinity, signatures = Affinity(capacity_bytes=5000), [sign(prompt=fresh_text()) for _ in range(50)]
    for signature in signatures:
        affinity.remember("replica", signature)
    known = [affinity.shared_blocks("replica", signature) == 25 for signature in signatures]
    assert known == sorted(known)
    assert 5 < sum(known) < 15


def test_a_text_is_signed_alike_whatever_surrounds_it():
    text = fresh_text()
    marked = {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}
    assert (
        sign(seed=1, messages=[user(text)]) == sign(messages=[user([marked])], model="m") == sign(input=text)
    )


def test_a_huge_body_is_placed_by_its_beginning():
    text = "é" * 2**19
    assert sign(prompt=text + "a").hashes == sign(prompt=text + "b").hashes != b""


def test_a_prompts_replica_says_nothing_of_other_tenants_or_salts():
    text = fresh_text()
    for other in (sign("b", prompt=text), sign("a", prompt=text, cache_salt="s")):
        balancer = ready_balancer(2)
        home = place(balancer, sign("a", prompt=text))
        assert place(balancer, other) is not home
        assert place(balancer, sign("a", prompt=text + "?")) is home


def test_a_stock_opening_does_not_draw_every_conversation():
    balancer = ready_balancer(4)
    homes = [place(balancer, sign(prompt="You are a helpful assistant. " + fresh_text())) for _ in range(8)]
    assert homes == 2 * balancer.replicas


def test_users_of_one_document_share_a_replica_until_it_is_overloaded():
    balancer, document, homes = ready_balancer(2), fresh_text(), []
    for _ in range(20):
        homes.append(place(balancer, sign(prompt=document + fresh_text(40))))
        homes[-1].open_requests += 1
    assert len(set(homes[:4])) == 1
    assert [replica.open_requests for replica in balancer.replicas] == [10, 10]


def test_summed_counts_do_not_fall_when_a_replica_stops_or_restarts():
    metrics = FleetMetrics()

    def scrape(**values):
        page = "# TYPE tokens_total counter\ntokens_total {0}\n# TYPE running gauge\nrunning {0}\n"
        lines = metrics.render([(url, page.format(value)) for url, value in values.items()]).splitlines()
        return [float(line.split()[1]) for line in lines if not line.startswith(b"#")]

    assert scrape(one=10, other=5) == [15, 15]
    assert scrape(one=12) == [17, 12]
    assert scrape(one=12, other=2) == [19, 14]


def test_a_chat_with_half_an_emoji_is_signed_as_its_replica_reads_it():
    cut, mended = (sign(messages=[user(f"A tool's output {end}")]) for end in ("\ud83d", "\ufffd"))
    assert cut == mended
    assert cut.hashes
