"""The commands about single keys.

`pannier get` reads one key.
"""

import argparse
import base64
import json
import sys
from datetime import UTC, datetime, timedelta
from typing import Any

import grpc

from pannier.keys import shorten
from pannier.v1 import admin_pb2, cache_pb2
from pannier.v1.admin_pb2_grpc import AdminServiceStub
from pannier.v1.cache_pb2_grpc import CacheServiceStub
from pannier_sidecar.cli.stubs import connect, facts_of
from pannier_sidecar.terminal import CommandError, Exit, printable, say, show_seconds

_NO_VALUE = {
    "not_found": (Exit.NOT_FOUND, "not found"),
    "miss": (Exit.UNKNOWN, "not cached, and the namespace has no origin to ask"),
    "loading": (Exit.UNKNOWN, "someone else is loading the key"),
}


def run_get(args: argparse.Namespace) -> int:
    request = cache_pb2.GetRequest(
        namespace=args.namespace,
        key=args.key,
        consistency_token=args.token,
        no_admit=args.no_admit,
        when_loading=cache_pb2.WhenLoading.Value(
            f"WHEN_LOADING_{(args.when_loading or 'unspecified').upper()}"
        ),
    )
    with connect(args) as channel:
        reply = CacheServiceStub(channel).Get(request, timeout=args.timeout)
    outcome = cache_pb2.Outcome.Name(reply.outcome).removeprefix("OUTCOME_").lower()
    tier = cache_pb2.Tier.Name(reply.tier).removeprefix("TIER_").lower() if reply.tier else None
    exit_code, reason = _NO_VALUE.get(outcome, (Exit.OK, ""))
    if args.json:
        facts = {"outcome": outcome, "tier": tier, "stale": reply.stale, "version": reply.version}
        print(json.dumps(facts | ({} if exit_code else _json_value(reply.value))))
    elif exit_code:
        raise CommandError(reason, exit_code)
    elif sys.stdout.isatty():
        value = reply.value.decode(errors="backslashreplace")
        print(printable(value, keep="\n\t").removesuffix("\n"))
        say(f"({len(reply.value):,} bytes from {tier}{', stale' if reply.stale else ''})")
    else:
        sys.stdout.buffer.write(reply.value)
    return exit_code


def _json_value(value: bytes) -> dict[str, str]:
    try:
        return {"value": value.decode()}
    except UnicodeDecodeError:
        return {"value_base64": base64.b64encode(value).decode()}


# `pannier invalidate`: removes keys, tags or a namespace from every sidecar.


_MEMBER_LISTS = {
    "confirmed": "confirmed by",
    "trust_expired": "trust ran out on",
    "unconfirmed_regions": "not yet confirmed in",
}


def run_invalidate(args: argparse.Namespace) -> int:
    min_versions = {name: least for key, least in args.min_version for name in spellings(args, key)}
    named = [name for key in args.keys for name in spellings(args, key)]
    keys = list(dict.fromkeys([*named, *min_versions]))
    if args.key_prefixes and (args.tag or args.all):
        raise CommandError("an adapter's option names keys, and would not narrow --tag or --all")
    if not (keys or args.tag or args.all):
        raise CommandError("name a key, a --tag or --all")
    request = cache_pb2.InvalidateRequest(
        namespace=args.namespace,
        keys=keys,
        tags=args.tag,
        all=args.all,
        wait_for_fleet=args.wait_for_fleet,
        min_versions=min_versions,
    )
    with connect(args) as channel:
        reply = CacheServiceStub(channel).Invalidate(request, timeout=args.timeout)
    members = {field: list(getattr(reply, field)) for field in _MEMBER_LISTS}
    if args.json:
        print(json.dumps({"consistency_token": reply.consistency_token, **members}))
    else:
        token = reply.consistency_token
        print(printable(f"invalidated; token: {token}" if token else "invalidated"))
        for field, names in members.items():
            if names:
                print(printable(f"{_MEMBER_LISTS[field]}: {', '.join(names)}"))
    return Exit.UNKNOWN if reply.unconfirmed_regions else Exit.OK


# `pannier inspect`: tells where a key is cached, and why, without loading it.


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
    "refused_by_full_redis": "not cached {age} ago: Redis was full, and refused the write",
    "redis_evicts": "Redis ran out of memory{lately} and evicted keys, perhaps this one",
    "redis_refuses": "Redis ran out of memory{lately} and refused new values, perhaps this one",
}
_OF_SERVER = ("redis_evicts", "redis_refuses")
_STORED_BY = {
    "load": "a read's load from the origin",
    "background_load": "a refresh's or prewarm's load from the origin",
    "fill": "a Fill (the application loaded it after a miss)",
    "set": "a plain Set",
    "set_as_of": "a Set with as_of",
    "set_through": "a write-through Set",
    "set_authoritative": "an authoritative Set",
    "add": "an Add",
    "increment": "an Increment",
    "unspecified": "an unknown call",
}
_NO_REASON = "nothing recent is known: it was not loaded, or has expired or been evicted"


def run_inspect(args: argparse.Namespace) -> int:
    found = []
    with connect(args) as channel:
        stub = AdminServiceStub(channel)
        for key in spellings(args, args.key):
            request = admin_pb2.InspectRequest(namespace=args.namespace, key=key)
            found.append({"key": key} | facts_of(stub.Inspect(request, args.timeout)))
        facts = max(found, key=_how_much_is_known)
        is_cached = facts["l1"] or facts["l2"]
        facts["similar"] = None if is_cached or facts["lease"] else _find(stub, args, facts["key"])
    print(json.dumps(facts) if args.json else "\n".join(map(printable, _lines(facts))))
    if is_cached:
        return Exit.OK
    return Exit.UNKNOWN if facts["redis_error"] or facts["lease"] else Exit.NOT_FOUND


def _how_much_is_known(facts: Facts) -> tuple[bool, int]:
    """Chooses among a key's spellings."""
    return bool(facts["l1"] or facts["l2"]), len(facts["reasons"])


def _find(stub: AdminServiceStub, args: argparse.Namespace, inspected: str) -> Facts | None:
    """The other keys that end with what was typed. None if they cannot be looked for."""
    request = admin_pb2.FindKeysRequest(namespace=args.namespace, suffix=args.key)
    try:
        similar = facts_of(stub.FindKeys(request, args.timeout))
    except grpc.RpcError as error:
        # A key that is too long is stored shortened, so none ends with it.
        if error.code() is not grpc.StatusCode.INVALID_ARGUMENT:
            say(f"could not look for keys that end with it: {error.details()}")
        return None
    return similar | {"keys": [key for key in similar["keys"] if key != inspected]}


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
    if facts["similar"]:
        sections["similar"] = _similar(facts["similar"])
    if facts["reasons"] or not (facts["l1"] or facts["l2"] or facts["lease"]):
        sections["why"] = _reasons(facts["reasons"]) or [_NO_REASON]
    return [
        f"{'' if at else title:9}{line}"
        for title, lines in sections.items()
        for at, line in enumerate(lines)
    ]


def _reasons(reasons: list[Facts]) -> list[str]:
    lines, lead = list[str](), ""
    for reason in reasons:
        age, left = show_seconds(reason["age_seconds"]), show_seconds(reason["remaining_seconds"])
        lately = "" if reason["age_seconds"] is None else " within the last hour,"
        line = _CAUSES[reason["cause"]].format(age=age, remaining=left, lately=lately, **reason)
        if reason["cause"] in _OF_SERVER:
            # Both reasons about the server have the same detail, which follows the last.
            detail = f"  {reason['detail']}"
            lines = [*(each for each in lines if each != detail), line, detail]
            # What is older need not be why: another sidecar may have stored a value since.
            lead = "also: "
        else:
            lines.append(lead + (f"{line} ({reason['detail']})" if reason["detail"] else line))
    return lines


def _similar(similar: Facts) -> list[str]:
    keys = similar["keys"]
    lines = ["these keys end with what you typed; inspect one of them:"] if keys else []
    lines += [f"  {key}" for key in keys]
    if similar["redis_error"]:
        lines.append(f"Redis could not be searched: {similar['redis_error']}")
    elif similar["is_partial"]:
        lines.append("there may be more" if keys else "none was found before the search ended")
    return lines


def _copy(copy: Facts) -> list[str]:
    what = f"{copy['value_bytes']:,} bytes" if copy["found"] else '"not found"'
    version = f"version {copy['version']}" if copy["version"] else "no version"
    left, age = copy["fresh_seconds"], copy["age_seconds"]
    ttl = f"ends in {show_seconds(left)}" if left > 0 else f"ended {show_seconds(-left)} ago"
    load = f"load {copy['load_id']}"
    if copy["stored_by"] in ("load", "background_load", "fill", "unspecified") and age is not None:
        load += f" began {'here ' * copy['loaded_here']}{show_seconds(age)} ago"
        # The load of a value with an exact TTL is not timed.
        if (took := copy["load_seconds"]) > 1e-6:
            load += f", and took {show_seconds(took)}"
    return [
        f"{copy['state'].replace('_', ' ')}: {what}, {version}; its TTL {ttl}",
        *_provenance(copy),
        load,
        f"tags: {', '.join(copy['tags'])}" if copy["tags"] else "no tags",
    ]


def _provenance(copy: Facts) -> list[str]:
    when, where = "at an unknown time", " or ".join(copy["stored_on"]) or "an unknown pod"
    if (age := copy["stored_seconds"]) is not None:
        moment = datetime.now(UTC) - timedelta(seconds=age)
        when = f"{show_seconds(age)} ago, at {moment:%Y-%m-%d %H:%M:%S} UTC"
    note = ""
    if copy["stored_by"] == "unspecified":
        note = " (release 0.2 and earlier record neither)"
    elif copy["stored_by"] == "increment" and not copy["stored_on"]:
        note = " (a counter records neither time nor pod)"
    return [f"stored {when}", f"by {_STORED_BY[copy['stored_by']]}, on {where}{note}"]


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


# `pannier keys`: lists what one sidecar's L1 holds.


_COLUMNS = "{:>11}  {:>7}  {}"


def run_keys(args: argparse.Namespace) -> int:
    request = admin_pb2.ListCachedKeysRequest(
        namespace=args.namespace, prefix=args.prefix, tag=args.tag
    )
    heading = [_COLUMNS.format("BYTES", "TTL", "KEY")] if args.long and not args.json else []
    with connect(args) as channel:
        for page in AdminServiceStub(channel).ListCachedKeys(request, args.timeout):
            if args.json:
                lines = [json.dumps(facts_of(each)) for each in page.keys]
            else:
                lines = [printable(_row(each) if args.long else each.key) for each in page.keys]
            print(*heading, *lines, sep="\n", flush=True)
            heading = []
    return Exit.OK


def _row(listed: Any) -> str:
    ttl = show_seconds(listed.fresh_seconds) if listed.fresh_seconds > 0 else "expired"
    notes = [] if listed.found else ['("not found")']
    if listed.tags:
        notes.append(f"tags: {', '.join(listed.tags)}")
    return _COLUMNS.format(f"{listed.memory_bytes:,}", ttl, "  ".join([listed.key, *notes]))


# Turns the name that an application uses for a key into the names that the sidecar may have.


# The adapters keep any key of up to this many characters as it is, and may shorten a longer one.
LONGEST_WHOLE_KEY = 250


def spellings(args: argparse.Namespace, key: str) -> list[str]:
    """The key with each prefix that its adapter may give it, whole and shortened."""
    names = [prefix + key for prefix in args.key_prefixes or [""]]
    if not (long := [name for name in names if len(name) > LONGEST_WHOLE_KEY]):
        return names
    with connect(args) as channel:
        limits = CacheServiceStub(channel).Describe(cache_pb2.DescribeRequest(), args.timeout)
    whole = [name for name in names if len(name.encode()) <= limits.max_key_bytes]
    return [*whole, *map(shorten, long)]
