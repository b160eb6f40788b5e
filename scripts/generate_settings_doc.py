"""Writes docs/settings.md from the settings model."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel

from pannier_sidecar.config.settings import Settings

PAGE = Path(__file__).resolve().parent.parent / "docs" / "settings.md"

INTRODUCTION = """\
# Settings

<!-- Written by scripts/generate_settings_doc.py: change the model, then run that. -->

`pannier serve --config FILE` reads YAML. With no file it serves one namespace, `default`, with no
origin and no Redis. `pannier serve --check` prints the settings in effect, secrets hidden.

```yaml
l1:
  max_bytes: 256MiB
redis:
  url: ${REDIS_URL}
namespaces:
  links:
    ttl: 1h30m
    origin:
      type: http
      url: http://127.0.0.1:8080/links/{key}
```

A wrong value, an unknown name or a name given twice stops the start. The error gives the setting's
path and what is allowed, and never quotes a value.

## Values

| Kind | Written as |
|---|---|
| duration | `90` (seconds), `250ms`, `1.5s`, `1h30m`. Units: `us`, `ms`, `s`, `m`, `h`, `d` |
| size | `1048576` (bytes); `256MiB` or `256Mi` (powers of 1024); `256MB` (powers of 1000) |
| text | As typed: `no`, `1.10` and `010` stay what they are. Quote text that starts with `{` |
| none | `null`, or nothing after the colon |

In any value, `${NAME}` is replaced by that variable, which must be set. `${NAME:-fallback}` covers
an unset or empty one, and `$${` is a plain `${`.

## Variables

`PANNIER__` and a setting's path, with two underscores between the names, overrides the file. Other
`PANNIER_*` variables are ignored, since Kubernetes sets such names for Services.

| Variable | Effect |
|---|---|
| `PANNIER__L1__MAX_BYTES=1GiB` | Sets `l1.max_bytes` |
| `PANNIER__LISTEN=127.0.0.1:7420,unix:///run/p.sock` | A list: commas, or YAML such as `[a, b]` |
| `PANNIER__NAMESPACES__MY_LINKS__TTL=1m` | The file's `my-links`, or else a new `my_links` |
| `PANNIER__NAMESPACES={links: {ttl: 1m}}` | Replaces a whole group with this YAML |
| `PANNIER__REDIS=` | An empty value, or `null`, means none |
"""

_UNITS = {
    "duration": (("h", 3600), ("m", 60), ("s", 1), ("ms", 0.001)),
    "size": (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("B", 1)),
}
_KINDS = {"integer": "whole number", "number": "number", "boolean": "`true`, `false`"}
_FORMATS = {"password": "secret text", "file-path": "file", "regex": "regular expression"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def render() -> str:
    return "\n".join([INTRODUCTION, *_sections(Settings, "", {})])


def _sections(model: type[BaseModel], path: str, shown: dict[type, str]) -> Iterator[str]:
    """A table for the group, then for each group inside it."""
    schemas = model.model_json_schema()["properties"]
    title = f"`{path}`" if path else "Top level"
    if "type" in schemas:
        title += f" with `type: {schemas['type']['const']}`"
    if model in shown:
        if not shown[model].startswith(title):
            yield f"## {title}\n\nAs {shown[model]}.\n"
        return
    shown[model] = title
    rows = [f"## {title}\n", "| Setting | Value | Default | Meaning |", "|---|---|---|---|"]
    for name, field in model.model_fields.items():
        if name != "type":
            schema = _without_null(schemas[name])
            default = "required"
            if not field.is_required():
                default = _default(field.get_default(call_default_factory=True), schema)
            meaning = " ".join((field.description or "").split()).replace("|", "\\|")
            rows.append(f"| `{name}` | {_kind(schema)} | {default} | {meaning or 'See below.'} |")
    yield "\n".join(rows) + "\n"
    for name, field in model.model_fields.items():
        is_map = _without_null(schemas[name]).get("type") == "object"
        for inner in _groups(field.annotation):
            yield from _sections(inner, f"{path}.{name}{'.NAME' * is_map}".lstrip("."), shown)


def _groups(annotation: Any) -> Iterator[type[BaseModel]]:
    if inspect.isclass(annotation) and hasattr(annotation, "model_fields"):
        yield annotation
    for argument in get_args(annotation):
        yield from _groups(argument)


def _without_null(schema: dict[str, Any]) -> dict[str, Any]:
    return schema if "x-unit" in schema else schema.get("anyOf", [schema])[0]


def _kind(schema: dict[str, Any]) -> str:
    kind = schema.get("type")
    if "x-unit" in schema:
        return schema["x-unit"]
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    if kind in _KINDS:
        bounds = [f"{sign} {schema[name]:,}" for name, sign in _BOUNDS.items() if name in schema]
        return f"{_KINDS[kind]} {', '.join(bounds)}".strip()
    if kind == "string":
        return _FORMATS.get(schema.get("format"), "text")
    return {"array": "list", "object": "by name"}.get(kind, "group")


def _default(value: Any, schema: dict[str, Any]) -> str:
    if isinstance(value, BaseModel):
        return "its defaults"
    if value in (None, "", [], {}):
        return "none"
    if isinstance(value, list | dict):
        return ", ".join(f"`{item}`" for item in value)
    for unit, size in _UNITS.get(schema.get("x-unit"), ()):
        if value and round(value / size, 6).is_integer():
            return f"`{round(value / size)}{unit}`"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
