"""The commands about single keys.

`pannier get` reads one key.
"""

import argparse
import base64
import json
import re
import sys
from typing import Any

from pannier_sidecar.cli.arguments import Commands, add_call_options, text
from pannier_sidecar.terminal import CommandError, Exit, printable, say, show_seconds

_NO_VALUE = {
    "not_found": (Exit.NOT_FOUND, "not found"),
    "miss": (Exit.UNKNOWN, "not cached, and the namespace has no origin to ask"),
    "loading": (Exit.UNKNOWN, "someone else is loading the key"),
}


def register_get(commands: Commands) -> None:
    parser = commands.add_parser(
        "get",
        help="read a key",
        description="Prints a key's value: as text on a terminal, and as exact bytes in a pipe.",
    )
    parser.add_argument("key", type=text)
    add_call_options(parser, timeout=60)
    parser.add_argument(
        "--token", type=text, default="", help="read nothing older than this invalidation"
    )
    parser.add_argument("--no-admit", action="store_true", help="leave no trace in L1")
    parser.add_argument(
        "--when-loading",
        choices=("wait", "stale", "return"),
        help="what to do if someone else is loading the key; default: as the namespace says",
    )
    parser.set_defaults(run=run_get)


def run_get(args: argparse.Namespace) -> int:
    from pannier.v1 import cache_pb2
    from pannier_sidecar.cli.stubs import connect

    request = cache_pb2.GetRequest(
        namespace=args.namespace,
        key=args.key,
        consistency_token=args.token,
        no_admit=args.no_admit,
        when_loading=cache_pb2.WhenLoading.Value(
            f"WHEN_LOADING_{(args.when_loading or 'unspecified').upper()}"
        ),
    )
    with connect(args) as sidecar:
        reply = sidecar.Get(request, timeout=args.timeout)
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


def register_invalidate(commands: Commands) -> None:
    parser = commands.add_parser(
        "invalidate",
        help="remove keys, tags or a whole namespace",
        description="Removes keys, tags or a whole namespace from every tier of every sidecar.",
    )
    parser.add_argument("keys", nargs="*", type=text, metavar="KEY")
    add_call_options(parser, timeout=60)
    add_adapter_options(parser)
    parser.add_argument(
        "--tag", action="append", type=text, default=[], help="every record with it; repeatable"
    )
    parser.add_argument("--all", action="store_true", help="every key of the namespace")
    parser.add_argument(
        "--wait-for-fleet",
        action="store_true",
        help="return only when no sidecar can still serve the old values",
    )
    parser.add_argument(
        "--min-version",
        action="append",
        type=_min_version,
        default=[],
        metavar="KEY=VERSION",
        help="invalidate the key, and cache no version of it below this one; repeatable",
    )
    parser.set_defaults(run=run_invalidate)


def run_invalidate(args: argparse.Namespace) -> int:
    from pannier.v1 import cache_pb2
    from pannier_sidecar.cli.stubs import connect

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
    with connect(args) as sidecar:
        reply = sidecar.Invalidate(request, timeout=args.timeout)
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


def _min_version(argument: str) -> tuple[str, int]:
    match = re.fullmatch("(.+)=([0-9]{1,20})", text(argument), re.DOTALL)
    if not match or int(match[2]) >= 2**64:
        raise argparse.ArgumentTypeError("must be KEY=VERSION, with a whole number below 2**64")
    return match[1], int(match[2])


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
}
_NO_REASON = "nothing recent is known: it was not loaded, or has expired or been evicted"


def register_inspect(commands: Commands) -> None:
    parser = commands.add_parser(
        "inspect",
        help="show where a key is cached, or why it is not",
        description="Shows what L1 and Redis hold for a key. It loads and changes nothing.",
    )
    parser.add_argument("key", type=text)
    add_call_options(parser, timeout=60)
    add_adapter_options(parser)
    parser.set_defaults(run=run_inspect)


def run_inspect(args: argparse.Namespace) -> int:
    from pannier.v1 import admin_pb2
    from pannier_sidecar.cli.stubs import connect_admin, facts_of

    requests = [
        admin_pb2.InspectRequest(namespace=args.namespace, key=key)
        for key in spellings(args, args.key)
    ]
    with connect_admin(args) as admin:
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


# `pannier keys`: lists what one sidecar's L1 holds.


_COLUMNS = "{:>11}  {:>7}  {}"


def register_keys(commands: Commands) -> None:
    parser = commands.add_parser(
        "keys",
        help="list the keys that L1 holds, by prefix or tag",
        description="Lists the keys in one sidecar's L1, in no order. It changes nothing.",
    )
    parser.add_argument("--prefix", type=text, default="", help="only keys that start so")
    parser.add_argument("--tag", type=text, help="only keys that have this tag")
    parser.add_argument(
        "-l", "--long", action="store_true", help="also show each key's memory, TTL and tags"
    )
    add_call_options(parser, timeout=None)
    parser.set_defaults(run=run_keys)


def run_keys(args: argparse.Namespace) -> int:
    from pannier.v1 import admin_pb2
    from pannier_sidecar.cli.stubs import connect_admin, facts_of

    request = admin_pb2.ListCachedKeysRequest(
        namespace=args.namespace, prefix=args.prefix, tag=args.tag
    )
    heading = [_COLUMNS.format("BYTES", "TTL", "KEY")] if args.long and not args.json else []
    with connect_admin(args) as admin:
        for page in admin.ListCachedKeys(request, args.timeout):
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


def add_adapter_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a key as an adapter's application names it")
    options = group.add_mutually_exclusive_group()
    options.add_argument(
        "--django",
        dest="key_prefixes",
        action="store_const",
        const=[":1:"],
        help="in Django's cache, with no KEY_PREFIX and VERSION 1",
    )
    for flag, metavar, spell, what in (
        ("--django-prefix", "PREFIX:VERSION", _django, "in Django's cache, with these settings"),
        ("--keyv", "NAMESPACE", _keyv, "in this namespace of Keyv's"),
        ("--spring", "CACHE", lambda name: [f"{text(name)}::"], "in this cache of Spring's"),
    ):
        options.add_argument(flag, dest="key_prefixes", type=spell, metavar=metavar, help=what)


def spellings(args: argparse.Namespace, key: str) -> list[str]:
    """The key with each prefix that its adapter may give it, whole and shortened."""
    names = [prefix + key for prefix in args.key_prefixes or [""]]
    if not (long := [name for name in names if len(name) > LONGEST_WHOLE_KEY]):
        return names
    from pannier.keys import shorten
    from pannier.v1 import cache_pb2
    from pannier_sidecar.cli.stubs import connect

    with connect(args) as sidecar:
        most = sidecar.Describe(cache_pb2.DescribeRequest(), timeout=args.timeout).max_key_bytes
    return [name for name in names if len(name.encode()) <= most] + [*map(shorten, long)]


def _keyv(namespace: str) -> list[str]:
    """Returns the namespace's prefixes.

    Keyv 5 puts one colon after its namespace, and Keyv 6 two.
    """
    return [f"{text(namespace)}:", f"{namespace}::"]


def _django(argument: str) -> list[str]:
    if not re.fullmatch(r".*:-?[0-9]+", text(argument), re.DOTALL):
        raise argparse.ArgumentTypeError("must be PREFIX:VERSION, such as shop:1")
    return [f"{argument}:"]
