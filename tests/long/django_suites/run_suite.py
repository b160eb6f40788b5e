"""Runs one suite in its unpacked source distribution, and writes each test's outcome as JSON.

Its arguments are the suite's name, a JSON object of the servers to use, and the output's path.
"""

import json
import runpy
import sys
import unittest
from pathlib import Path

import django
from django.conf import settings
from django.core.cache.backends.dummy import DummyCache
from django.test.runner import DiscoverRunner

SQLITE = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
APPS = [f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")]

urlpatterns = []


def cachalot(servers):
    """Its own settings, on Postgres and SQLite."""
    own = {name: value for name, value in runpy.run_path("settings.py").items() if name.isupper()}
    postgres = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": "postgres",
        "USER": "postgres",
        "HOST": "127.0.0.1",
        "PORT": servers["postgres"],
    }
    databases = {"default": postgres, "sqlite3": SQLITE | {"TEST": {"NAME": "test.sqlite3"}}}
    caches = {alias: servers[alias] for alias in ("default", "other")}
    return ["cachalot.tests", "cachalot.admin_tests"], own | {
        "DATABASES": databases,
        "CACHES": caches,
    }


def waffle(servers):
    """Its distribution lacks `test_app`, so the modules that need it are left out."""
    modules = {file.stem for file in Path("waffle/tests").glob("test_*.py")}
    whole = sorted(modules - {"test_decorators", "test_mixin", "test_templates", "test_waffle"})
    return [f"waffle.tests.{name}" for name in whole], {
        "INSTALLED_APPS": [*APPS, "django.contrib.admin", "django.contrib.messages", "waffle"],
        "DATABASES": {"default": SQLITE, "readonly": dict(SQLITE)},
        "ROOT_URLCONF": "waffle.urls",
        "MIDDLEWARE": [
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            "waffle.middleware.WaffleMiddleware",
        ],
        "TEMPLATES": [
            {"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}
        ],
        "WAFFLE_CACHE_PREFIX": "test:",
    }


class SilentCache(DummyCache):
    """Hides an outage, as memcached's clients do. Neither of the compared backends does that."""

    def add(self, *args, **kwargs):
        return False


def ratelimit(servers):
    silent = {"BACKEND": f"{__name__}.SilentCache"}
    return ["django_ratelimit.tests"], {
        "INSTALLED_APPS": [*APPS, "django_ratelimit"],
        "CACHES": {
            "default": servers["default"],
            "connection-errors": silent,
            "connection-errors-redis": silent,
            "instant-expiration": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"},
        },
    }


def throttles(servers):
    return ["tests.test_throttling"], {"INSTALLED_APPS": [*APPS, "rest_framework"]}


class Outcomes(unittest.TextTestResult):
    def startTestRun(self):
        self.started = []

    def startTest(self, test):
        super().startTest(test)
        self.started.append(test.id())

    def by_test(self):
        outcomes = dict.fromkeys(self.started, "passed")
        for outcome, entries in {
            "skipped": self.skipped,
            "failed": self.failures,
            "error": self.errors,
            "failed as expected": self.expectedFailures,
            "passed unexpectedly": [(test, "") for test in self.unexpectedSuccesses],
        }.items():
            outcomes.update({test.id(): outcome for test, _ in entries})
        return outcomes


class Runner(DiscoverRunner):
    def get_resultclass(self):
        return Outcomes

    def run_checks(self, databases):
        """Some of the projects check a backend's name against a list."""

    def suite_result(self, suite, result, **kwargs):
        return result.by_test()


def main(name, servers, output):
    sys.path.insert(0, "")
    servers = json.loads(servers)
    labels, own = globals()[name](servers)
    common = {
        "SECRET_KEY": "test",
        "ROOT_URLCONF": __name__,
        "DATABASES": {"default": SQLITE},
        "CACHES": {"default": servers["default"]},
        "PASSWORD_HASHERS": ["django.contrib.auth.hashers.MD5PasswordHasher"],
    }
    settings.configure(**common | own)
    django.setup()
    if name == "cachalot":
        from cachalot.settings import SUPPORTED_CACHE_BACKENDS

        # It warns of any backend whose name it does not know, and one test counts the warnings.
        SUPPORTED_CACHE_BACKENDS.add("pannier.django.PannierCache")
    Path(output).write_text(json.dumps(Runner(interactive=False).run_tests(labels)))


if __name__ == "__main__":
    main(*sys.argv[1:])
