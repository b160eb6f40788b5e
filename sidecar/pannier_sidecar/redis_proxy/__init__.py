"""A caching proxy for the application's own Redis. docs/redis-proxy.md has its promises."""
