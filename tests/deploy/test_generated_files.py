import json

import jsonschema
import pytest
import yaml

from scripts import generate_dashboards, generate_kustomize, generate_values_schema
from tests.deploy.tools import CHART, ROOT


@pytest.mark.parametrize(
    "script", [generate_values_schema, generate_dashboards, generate_kustomize]
)
def test_committed_files_are_current(script):
    stale = [path for path, text in script.render().items() if path.read_text() != text]
    assert not stale, f"run: python -m {script.__name__}"


def is_allowed(values):
    schema = json.loads((CHART / "values.schema.json").read_text())
    return jsonschema.Draft7Validator(schema).is_valid(yaml.safe_load(values))


@pytest.mark.parametrize(
    "values",
    [
        "settings: "
        + json.dumps(yaml.safe_load((ROOT / "deploy/compose/pannier.yaml").read_text())),
        "settings: {listen: '127.0.0.1:9000', log_level: '${LEVEL:-info}', region: '${REGION}'}",
        "settings: {redis: {cluster: '${IS_CLUSTER}', timeout: 0.5}, limits: null, audit: {}}",
        "settings: {namespaces: {a: null, b: {ttl: 1h30m, ttl_jitter: '0.2', schema_version: 3}}}",
        "settings: {namespaces: {a: {origin: {type: grpc, target: 'a:1', max_rate: '${RATE}'}}}}",
        "settings: {namespaces: {a: {origin: {type: postgres, dsn: '${DSN}', query: SELECT $1}}}}",
        "{alerts: {maxOriginShare: '0.05'}, resources: {limits: {cpu: 1}}, native: false}",
    ],
)
def test_the_schema_allows(values):
    assert is_allowed(values)


@pytest.mark.parametrize(
    "values",
    [
        "standalon: true",
        "standalone: 'false'",
        "redis: {password: secret}",
        "settings: {transport: http}",
        "settings: {limits: {max_keys_per_call: 0}}",
        "settings: {limits: {max_keys_per_call: many}}",
        "settings: {namespaces: {'a:b': {}}}",
        "settings: {namespaces: {a: {ttl: 5 minutes}}}",
        "settings: {namespaces: {a: {origin: {type: http}}}}",
        "settings: {namespaces: {a: {origin: {type: grpc, url: 'http://a/{key}'}}}}",
    ],
)
def test_the_schema_refuses(values):
    assert not is_allowed(values)
