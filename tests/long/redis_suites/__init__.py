"""Runs the test suites of Redis and redis-py through the Redis proxy, and straight on Redis."""
