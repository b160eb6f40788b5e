"""Runs other projects' own test suites on RedisCache and on PannierCache, and compares them.

`make django-suites` installs them. It also runs the adapters beside OpenTelemetry's
instrumentation, whose releases pin an older SDK than the daemon's.
"""
