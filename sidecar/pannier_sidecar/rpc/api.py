"""Puts the API's handlers on a server."""

import asyncio
from functools import partial

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import Fleet
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.rpc.handlers import direct_handler
from pannier_sidecar.rpc.read_stream import serve_stream
from pannier_sidecar.rpc.reads import Reads
from pannier_sidecar.rpc.reuse import Grants
from pannier_sidecar.rpc.servicer import CacheServicer, Watchers, servicer_methods
from pannier_sidecar.rpc.transport import Method, Server, create_server
from pannier_sidecar.rpc.writes import Writes

SERVICE = pb.DESCRIPTOR.services_by_name["CacheService"]


def create_api(settings: Settings, cache: Cache, fleet: Fleet, ready: asyncio.Event) -> Server:
    grants, watchers = (
        Grants(settings.near_cache, cache.context.trust),
        Watchers(cache),
    )
    cache.context.listeners += [grants, watchers]
    reads, writes = Reads(cache, fleet, ready, grants), Writes(cache, fleet, ready, grants)
    server = create_server(settings.transport, settings.limits.max_message_bytes)
    get_stream = partial(serve_stream, server, reads, settings.limits)
    methods = {
        "Get": Method(reads.get_framed, shortcut=reads.hit, is_read=True),
        "GetMany": Method(direct_handler(pb.GetManyRequest, reads.get_many), is_read=True),
        "GetStream": Method(get_stream, awaits=True, streams_requests=True, streams_replies=True),
        "Set": Method(direct_handler(pb.SetRequest, writes.set)),
        "SetMany": Method(direct_handler(pb.SetManyRequest, writes.set_many)),
        "Add": Method(direct_handler(pb.AddRequest, writes.add)),
        "Increment": Method(direct_handler(pb.IncrementRequest, writes.increment)),
        "Touch": Method(direct_handler(pb.TouchRequest, writes.touch)),
        "Delete": Method(direct_handler(pb.DeleteRequest, writes.delete)),
        "Invalidate": Method(direct_handler(pb.InvalidateRequest, writes.invalidate)),
        **servicer_methods(SERVICE, CacheServicer(cache, fleet, ready, grants, watchers)),
    }
    server.add_service(SERVICE.full_name, methods)
    server.on_start.append(grants.open)
    # Grants end first, because a successor may take the address while calls are still ending here.
    server.on_stop += [grants.close, watchers.close]
    return server
