"""Merges the replicas' replies into one: their lists of pins, and their dashboard data."""

from collections import ChainMap
from collections.abc import Sequence

from trunkline.fleet.replica import ReplicaReply
from trunkline.frontend.journal import RECENT_REQUESTS


def merge_pins(answers: Sequence[ReplicaReply]) -> ReplicaReply:
    """Takes the union, since a pin with a `ttl` may have expired on replicas that did not use it."""
    listings = [answer.json() for answer in answers]
    merged = {
        key: list({pin["name"]: pin for listing in reversed(listings) for pin in listing[key]}.values())
        for key in ("data", "computing")
        if key in listings[0]
    }
    merged["data"].sort(key=lambda pin: pin["name"])
    return answers[0].with_json(listings[0] | merged)


def merge_trees(answers: Sequence[ReplicaReply]) -> ReplicaReply:
    """Puts the trees side by side, so a prefix appears once for each replica whose memory it takes."""
    trees = [answer.json() for answer in answers]
    joined = {name: sum(tree[name] for tree in trees) for name in ("tokens", "device_tokens", "host_tokens")}
    blocks = [block for tree in trees for block in tree["blocks"]]  # each engine seeds its own ids
    # Only the replica that has the selected or zoomed prefix names it.
    return answers[0].with_json({**ChainMap(*trees), **joined, "blocks": blocks})


def merge_activities(answers: Sequence[ReplicaReply], replicas: int) -> ReplicaReply:
    activities = [answer.json() for answer in answers]
    recent = [
        entry | {"number": f"{activity['epoch']}-{entry['number']}"}
        for activity in activities
        for entry in activity["recent"]
    ]
    periods = [period for activity in activities for period in activity["periods"]]
    engines = [activity["engine"] for activity in activities]
    tiers = activities[0]["capacity"]
    joined = {
        "epoch": " ".join(activity["epoch"] for activity in activities),
        "engine": max(engines, key=lambda engine: (bool(engine["ended_because"]), engine["silent_seconds"])),
        "replicas": {"missing": replicas - len(answers), "all": replicas},
        "capacity": {tier: sum(activity["capacity"][tier] for activity in activities) for tier in tiers},
        "periods": sorted(periods, key=lambda period: -period["age"]),
        "recent": sorted(recent, key=lambda entry: entry["age"])[:RECENT_REQUESTS],
    }
    return answers[0].with_json(activities[0] | joined)
