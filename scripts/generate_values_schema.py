"""Writes both charts' values.schema.json, from the settings model and each chart's values.yaml."""

import json
from pathlib import Path
from typing import Any

import yaml

from pannier_sidecar.config.settings import Settings

Schema = dict[str, Any]

HELM = Path(__file__).resolve().parent.parent / "helm"
LIBRARY, INSTALLABLE = HELM / "pannier-sidecar", HELM / "pannier"

VARIABLE: Schema = {"type": "string", "pattern": r"\$\{[A-Za-z_]"}
# The daemon reads every scalar as text, and `helm --set` makes a string of a fraction.
SPELLINGS = {
    "integer": r"^[0-9]+$",
    "number": r"^[0-9]*\.?[0-9]+$",
    "boolean": r"^(true|false)$",
}

SIZE: Schema = {"type": ["string", "integer"]}
NUMBER: Schema = {"type": ["number", "string"], "minimum": 0, "pattern": SPELLINGS["number"]}
LABELS: Schema = {"type": "object", "additionalProperties": {"type": "string"}}
LABEL_VALUE: Schema = {
    "type": "string",
    "pattern": r"^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?$",
}
NAMED: Schema = {"type": "array", "items": {"type": "object", "required": ["name"]}}
# Any other value has the type of its default, and a group has only the names in its default.
NOT_LIKE_THEIR_DEFAULTS: dict[str, Schema] = {
    "settings": {"$ref": "#/definitions/Settings"},
    "fleet": LABEL_VALUE,
    "profile": {"enum": ["default", "small"]},
    "native": {"enum": ["auto", True, False]},
    "image.pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
    "resources": {"type": "object"},
    "memoryHeadroom": SIZE,
    "job.l1Bytes": SIZE,
    "job.resources": {"type": "object"},
    "securityContext": {"type": "object"},
    "env": NAMED,
    "volumes": NAMED,
    "volumeMounts": NAMED,
    "imagePullSecrets": NAMED,
    "devRedis.maxMemory": SIZE,
    "injection.labelValue": LABEL_VALUE,
    "podMonitor.labels": LABELS,
    "podMonitor.interval": {"type": "string", "pattern": r"^([0-9]+(h|m|s|ms))+$"},
    "alerts.labels": LABELS,
    "alerts.maxOriginShare": NUMBER,
    "dashboards.labels": LABELS,
    "dashboards.annotations": LABELS,
    "networkPolicy.appPorts": {
        "type": ["array", "null"],
        "items": {"type": "integer", "minimum": 1, "maximum": 65535},
    },
}


def render() -> dict[Path, str]:
    library = yaml.safe_load((LIBRARY / "values.yaml").read_text())
    # Helm adds it.
    library |= {"global": {}}
    installable = yaml.safe_load((INSTALLABLE / "values.yaml").read_text())
    installable |= library | {LIBRARY.name: {}}
    return {
        LIBRARY / "values.schema.json": _document(library),
        INSTALLABLE / "values.schema.json": _document(installable),
    }


def _document(defaults: dict[str, Any]) -> str:
    document = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Written by scripts/generate_values_schema.py.",
        **_like(defaults, ""),
        "definitions": _settings_definitions(),
    }
    return json.dumps(document, indent=1) + "\n"


def _like(default: object, path: str) -> Schema:
    if path in NOT_LIKE_THEIR_DEFAULTS:
        return NOT_LIKE_THEIR_DEFAULTS[path]
    if isinstance(default, dict) and default:
        properties = {
            name: _like(value, f"{path}.{name}".removeprefix("."))
            for name, value in default.items()
        }
        return {"type": "object", "additionalProperties": False, "properties": properties}
    if type(default) is int:
        return {"type": "integer", "minimum": 0}
    return {"type": {dict: "object", list: "array", str: "string", bool: "boolean"}[type(default)]}


def _settings_definitions() -> Schema:
    schema = Settings.model_json_schema(ref_template="#/definitions/{model}")
    definitions = schema.pop("$defs") | {"Settings": schema}
    # The chart can fill these in.
    for name in ("RedisSettings", "RedisProxySettings"):
        definitions[name]["required"].remove("url")
    return {name: _as_written(definition) for name, definition in definitions.items()}


def _as_written(schema: Schema) -> Schema:
    """Widens a setting's schema to what the daemon takes in a file."""
    dropped = ("title", "default", "format", "writeOnly", "discriminator", "x-unit")
    schema = {word: value for word, value in schema.items() if word not in dropped}
    for word in ("properties", "patternProperties"):
        if word in schema:
            schema[word] = {name: _as_written(child) for name, child in schema[word].items()}
    for word in ("items", "additionalProperties"):
        if isinstance(schema.get(word), dict):
            schema[word] = _as_written(schema[word])
    if "patternProperties" in schema:
        schema["additionalProperties"] = False
    if union := schema.pop("anyOf", None) or schema.pop("oneOf", None):
        options = [_as_written(option) for option in union]
        flat = [leaf for option in options for leaf in option.get("anyOf", [option])]
        return schema | {"anyOf": [leaf for at, leaf in enumerate(flat) if leaf not in flat[:at]]}

    kind = schema.get("type")
    if kind in ("object", "array"):
        # An empty group has its defaults.
        return schema if schema.get("required") else schema | {"type": [kind, "null"]}
    if kind in SPELLINGS:
        pattern = f"{SPELLINGS[kind]}|{VARIABLE['pattern']}"
        return schema | {"type": [kind, "string"], "pattern": pattern}
    if "enum" in schema:
        return {"description": schema.pop("description", ""), "anyOf": [schema, VARIABLE]}
    if "pattern" in schema:
        return schema | {"pattern": f"{schema['pattern']}|{VARIABLE['pattern']}"}
    if kind == "string" and "const" not in schema:
        return schema | {"type": ["string", "number", "boolean"]}
    return schema


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
