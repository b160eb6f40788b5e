"""One set of scenarios for every language's client, against real sidecars.

Each language has a *driver*, a small program that makes calls on its client as it is told to.
`languages.py` builds and starts it. Run one language with
`pytest tests/clients/every_language -k python`.

A driver reads one JSON object a line on stdin, writes one a line on stdout, and exits when stdin
ends. Both are UTF-8, a line ends only at a line feed, and it may be megabytes long. Values are
base64, and null means that there is none. Every field below is always present. The client's
warnings go to stderr.

A request has an `id`, an `op` and the op's fields. It starts a call, which runs beside the others
and ends in one reply with that `id`. Every op but `connect` also has a `namespace`.

    op           fields                                 the reply's fields
    connect      address, timeout_ms, connect_wait_ms
    get          key                                    value
    read         key                                    value, unsure
    get_many     keys                                   values {key: value}, failures {key: error}
    get_or_load  key, tags                              value
    set          key, value, tags
    invalidate   keys, tags, all, wait_for_fleet
    prewarm      keys                                   loaded, not_found, failed (all counts)

`connect` closes the client, if there is one, and makes a new one whose other options are the
defaults. `values` holds only the keys that were found.

A call that fails replies `{"id": 1, "error": ..., "message": ...}`. The error is `invalid_request`,
`limit_exceeded`, `deadline_exceeded`, `unreachable`, `unavailable` (for any other Unavailable),
`cancelled`, `loader` (the loader's own error came through) or `other`.

When the client calls the loader of a `get_or_load`, the driver writes `{"id": 1, "load": true}`,
and the loader waits. These messages carry the `id` of a call, and have no reply of their own:

    loaded       value      The loader returns this; null is "not found".
    load_failed             The loader fails.
    cancel                  Cancels a `get` or a `get_or_load`, and its loader, as the language
                            does. Ignore it if the call has ended.
"""
