"""Runs Django's BaseCacheTests.

Its arguments are Django's `tests` folder, a backend's path, and for RedisCache a URL.
"""

import copy
import sys
import unittest

import django
import redis
from asgiref.sync import async_to_sync
from django.conf import settings
from django.db import connection
from django.test import TestCase, override_settings

from pannier.django import PannierCache

# RedisCache skips these.
CULLING = {"test_cull", "test_zero_cull", "test_cull_delete_when_store_empty"}
METHODS = "add get set touch delete get_many get_or_set has_key incr decr set_many delete_many"


class AsyncOnly(PannierCache):
    """Lets the same tests reach the async methods."""

    def get_or_set(self, key, default, *args, **kwargs):
        return async_to_sync(self.aget_or_set)(key, default, *args, **kwargs)


def through_async(name):
    def call(self, *args, **kwargs):
        # BaseCache's async methods may call the plain ones, which must not lead back here.
        plain = copy.copy(self)
        plain.__class__ = PannierCache
        return async_to_sync(getattr(plain, f"a{name}"))(*args, **kwargs)

    return call


for name in {*METHODS.split(), "clear", "close", "incr_version", "decr_version"} - {"get_or_set"}:
    setattr(AsyncOnly, name, through_async(name))


def main(folder, backend, url=""):
    sys.path.insert(0, folder)
    memory = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    settings.configure(DATABASES={"default": memory}, INSTALLED_APPS=["cache"], ALLOWED_HOSTS=["*"])
    django.setup()
    connection.creation.create_test_db(verbosity=0)
    from cache import tests

    caches = tests.caches_setting_for_tests(
        BACKEND=backend, LOCATION=url, exclude=tests.redis_excluded_caches
    )

    @override_settings(CACHES=caches)
    class Tests(tests.BaseCacheTests, TestCase):
        if url:
            # As in Django's own tests of RedisCache.
            incr_decr_type_error = redis.ResponseError

    names = [name for name in unittest.TestLoader().getTestCaseNames(Tests) if name not in CULLING]
    result = unittest.TextTestRunner().run(unittest.TestSuite(map(Tests, names)))
    sys.exit(not result.wasSuccessful() or bool(result.skipped) or result.testsRun < 40)


if __name__ == "__main__":
    main(*sys.argv[1:])
