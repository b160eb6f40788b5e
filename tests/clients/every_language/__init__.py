"""One set of scenarios for every language's client, against real sidecars.

Each language has a *driver*, a small program that makes calls on its client as it is told to.
`languages.py` builds and starts it. Run one language with
`pytest tests/clients/every_language -k python`.

A driver reads one JSON object a line on stdin, writes one a line on stdout, and exits when stdin
ends. Both are UTF-8, a line ends only at a line feed, and it may be megabytes long. Values are
base64, and null means that there is none. Every field below is always present. The client's
warnings go to stderr.

A request has an `id`, an `op` and the op's fields. It starts a call, which runs beside the others
and ends in one reply with that `id`. Every op but `connect` and `stats` also has a `namespace`.

    op                fields                                    the reply's fields
    connect           address, timeout_ms, connect_wait_ms,
                      shape
    get               key, traceparent                          value
    read              key                                       value, unsure, as_of
    get_many          keys, traceparent                         values, failures
    get_or_load       key, tags, traceparent                    value
    get_or_load_many  keys, tags                                values, failures
    set               key, value, tags, ttl_ms, version, as_of, applied
                      authoritative, exact_ttl
    set_many          values, tags, authoritative               failures
    add               key, value, ttl_ms                        added
    increment         key, delta, create, ttl_ms                count (null if absent)
    touch             key, ttl_ms                               existed
    delete            key                                       existed
    invalidate        keys, tags, all, wait_for_fleet,
                      min_versions {key: version}
    prewarm           keys                                      loaded, not_found, failed (counts)
    stats                                                       what docs/clients.md lists

`connect` closes the client, if there is one, and makes a new one whose other options are the
defaults. With a `shape`, its codec writes that text before each value, and cannot decode a value
that does not begin with it. `values` is {key: value} and holds only the keys that were found, and
`failures` is {key: error}. A `ttl_ms` or `version` of 0 is none. `as_of` is a decimal string, and
"0" for none. Unless `traceparent` is empty, the call is made inside that span, by OpenTelemetry.

A call that fails replies `{"id": 1, "error": ..., "message": ...}`. The error is `invalid_request`,
`limit_exceeded`, `deadline_exceeded`, `unreachable`, `unavailable` (for any other Unavailable),
`codec`, `cancelled`, `loader` (the loader's own error came through) or `other`.

When the client calls a loader, the driver writes `{"id": 1, "load": true}`, with `keys` too for a
batch, and the loader waits. These messages carry the `id` of a call, and get no reply:

    loaded       value      The loader returns this; null is "not found".
                 values     The same for a batch. A key that is left out is "not found".
    load_failed             The loader fails, with an error whose text is "the source is down".
    cancel                  Cancels a `get` or a `get_or_load`, and its loader, as the language
                            does. Ignore it if the call has ended.

When stdin ends, the driver closes its client and exits.
"""
