"""`pannier inspect`: tells where a key is cached, and why, without loading it."""

import argparse
import json
from typing import Any

from pannier_sidecar.cli.arguments import Commands, add_call_options, text
from pannier_sidecar.cli.errors import Exit
from pannier_sidecar.cli.keynames import add_adapter_options, spellings
from pannier_sidecar.cli.terminal import printable, show_seconds

Facts = dict[str, Any]

_CAUSES = {
    "held_off": "held off: a plain Set is refused for {remaining} more (set_hold_off)",
    "ruled_out": "ruled out: by the namespace's key, key_pattern or bloom, it cannot exist",
    "key_invalidated": "invalidated {age} ago by its key; source: {source}, on {member}",
    "tag_invalidated": "invalidated {age} ago by the tag {tag}; source: {source}, on {member}",
    "all_invalidated": "invalidated {age} ago by `all`; source: {source}, on {member}",
    "written": "written {age} ago on {member}, which left no value or one that has since gone",
    "too_large": "not cached {age} ago: too large for max_value_bytes",
    "too_many_tags": "not cached {age} ago: too many tags for limits.max_tags_per_record",
    "tag_too_long": "not cached {age} ago: a tag is too long for limits.max_key_bytes",
    "no_store": "not cached {age} ago: refused by its source",
    "zero_ttl": "not cached {age} ago: its TTL was 0 (see ttl and negative_ttl)",
    "below_min_version": "not cached {age} ago: below a minimum version",
    "changed_since_read": "not cached {age} ago: the key may have changed after it was read",
    "set_held_off": "not cached {age} ago: a Set was held off",
    "deleted_since_miss": "not cached {age} ago: it was deleted after its writer had missed it",
    "load_failed": "not cached {age} ago: the load failed",
}
_NO_REASON = "nothing recent is known: it was not loaded, or has expired or been evicted"


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "inspect",
        help="show where a key is cached, or why it is not",
        description="Shows what L1 and Redis hold for a key. It loads and changes nothing.",
    )
    parser.add_argument("key", type=text)
    add_call_options(parser, timeout=60)
    add_adapter_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pannier.v1 import admin_pb2, admin_pb2_grpc
    from pannier_sidecar.cli.connection import open_channel
    from pannier_sidecar.cli.facts import facts_of

    requests = [
        admin_pb2.InspectRequest(namespace=args.namespace, key=key)
        for key in spellings(args, args.key)
    ]
    with open_channel(args) as channel:
        admin = admin_pb2_grpc.AdminServiceStub(channel)
        found = [facts_of(admin.Inspect(request, timeout=args.timeout)) for request in requests]
    # Of the key's spellings, take the one that more is known of.
    facts = max(found, key=lambda each: (bool(each["l1"] or each["l2"]), bool(each["reasons"])))
    print(json.dumps(facts) if args.json else "\n".join(map(printable, _lines(facts))))
    if facts["l1"] or facts["l2"]:
        return Exit.OK
    return Exit.UNKNOWN if facts["redis_error"] or facts["lease"] else Exit.NOT_FOUND


def _lines(facts: Facts) -> list[str]:
    trust = "" if facts["trusted"] else ", which may have missed invalidations"
    in_redis = "nothing" if facts["has_redis"] else "this sidecar has none"
    if facts["redis_error"]:
        in_redis = f"unknown: {facts['redis_error']}"
    sections = {
        "sidecar": [facts["member"] + trust],
        "L1": _copy(facts["l1"]) if facts["l1"] else ["nothing"],
        "Redis": _copy(facts["l2"]) if facts["l2"] else [in_redis],
        "lease": _lease(facts["lease"], facts["waiting_calls"]) if facts["lease"] else ["none"],
    }
    if facts["min_version"]:
        sections["floor"] = [f"versions below {facts['min_version']} are not cached"]
    if facts["reasons"] or not (facts["l1"] or facts["l2"] or facts["lease"]):
        sections["why"] = [*map(_reason, facts["reasons"])] or [_NO_REASON]
    return [
        f"{'' if at else title:9}{line}"
        for title, lines in sections.items()
        for at, line in enumerate(lines)
    ]


def _reason(reason: Facts) -> str:
    age, remaining = show_seconds(reason["age_seconds"]), show_seconds(reason["remaining_seconds"])
    line = _CAUSES[reason["cause"]].format(age=age, remaining=remaining, **reason)
    return f"{line} ({reason['detail']})" if reason["detail"] else line


def _copy(copy: Facts) -> list[str]:
    what = f"{copy['value_bytes']:,} bytes" if copy["found"] else '"not found"'
    version = f"version {copy['version']}" if copy["version"] else "no version"
    left, age = copy["fresh_seconds"], copy["age_seconds"]
    ttl = f"ends in {show_seconds(left)}" if left > 0 else f"ended {show_seconds(-left)} ago"
    began = "at an unknown time" if age is None else f"{show_seconds(age)} ago"
    took = show_seconds(copy["load_seconds"])
    return [
        f"{copy['state'].replace('_', ' ')}: {what}, {version}; its TTL {ttl}",
        f"load {copy['load_id']} began {'here ' * copy['loaded_here']}{began}, and took {took}",
        f"tags: {', '.join(copy['tags'])}" if copy["tags"] else "no tags",
    ]


def _lease(lease: Facts, waiting_calls: int) -> list[str]:
    holder = "this sidecar" if lease["held_here"] else "another sidecar, or a Set"
    if lease["lent"]:
        holder = "an application on this sidecar"
    left = lease["remaining_seconds"]
    end = "" if left is None else f"; it ends in {show_seconds(left)} unless renewed"
    return [
        f"load {lease['load_id']}, held for {show_seconds(lease['age_seconds'])} by {holder}{end}",
        f"waiting calls here: {waiting_calls}; waiting sidecars: {lease['waiting_sidecars']}",
    ]
