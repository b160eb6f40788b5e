"""Reads the settings from a YAML file and from `PANNIER__*` variables.

YAML's own typing is not used: every scalar but null stays text until the model, which knows what
the setting is, converts it. So `no` can be a key, `1.10` a version, and `1:30` is never 90.
"""

import asyncio
import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from pannier_sidecar.config.settings import Settings

VARIABLE_PREFIX = "PANNIER__"
_REFERENCE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\})?")
_YAML_LIST = re.compile(r"\[.*\]|- .*", re.DOTALL)


class SettingsError(Exception):
    """One line for each wrong setting. It quotes no value, since any could be a secret."""


def load_settings(path: Path | None, environ: Mapping[str, str]) -> Settings:
    tree = _read_file(path) if path else {}
    problems: list[str] = []
    sources: dict[str, str] = {}
    # In order of name, so that a variable for one setting wins over one for its whole group.
    for name in sorted(environ):
        if name.startswith(VARIABLE_PREFIX):
            sources[_override(tree, name, environ[name])] = name
    tree = _prepare(tree, Settings, "", environ, problems)
    # A setting whose variable is missing would otherwise be reported twice.
    reported = {problem.partition(": ")[0] for problem in problems}
    try:
        settings = Settings.model_validate(tree)
    except ValidationError as error:
        found = (_describe(details, tree) for details in error.errors())
        problems += [line for line in found if line.partition(": ")[0] not in reported]
    if problems:
        raise SettingsError("\n".join(_credit(line, sources) for line in problems))
    return settings


class _TextLoader(yaml.SafeLoader):
    """Resolves only null and merge keys, and refuses a name that is given twice."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in rules if tag.endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    yaml_constructors = {  # noqa: RUF012
        tag: constructor
        for tag, constructor in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.endswith((":null", ":str", ":seq", ":map"))
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                problem = "a value that starts with { needs quotes"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
            if name.value in seen:
                problem = f"`{name.value}` is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
            if (name.value, name.start_mark.column, value.value) == ("redis", 0, ""):
                problem = "`redis` has nothing under it; for no Redis, leave it out or write null"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
            seen.add(name.value)
            if name.tag.endswith(":null"):
                name.tag = self.DEFAULT_SCALAR_TAG
        return node


def _read_file(path: Path) -> dict[str, Any]:
    try:
        tree = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None
    # An editor empties a file before it writes, and the defaults have no Redis and no namespace.
    if tree in (None, {}):
        raise SettingsError(f"{path}: is empty")
    if not isinstance(tree, dict):
        raise SettingsError(f"{path}: must hold `name: value` lines")
    return tree


def _parse(text: bytes, source: str) -> Any:
    try:
        documents = [each for each in yaml.load_all(text, _TextLoader) if each is not None]
    except yaml.MarkedYAMLError as error:
        # PyYAML's own text shows the line, and quotes an unquoted secret that starts with * or !.
        problem = re.sub(r"(alias|tag|anchor|handle) ['\"].*", r"\1", error.problem or "")
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        has_braces = mark is not None and _has_unquoted_braces(text, mark.line)
        hint = "; quote a value that holds { or }" if has_braces else ""
        hint += "; indent with spaces" if r"'\t'" in problem else ""
        raise SettingsError(f"{source}{place}: {problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{source}: is not UTF-8 text at position {error.position}") from None
    except RecursionError:
        raise SettingsError(f"{source}: is nested too deeply") from None
    if len(documents) > 1:
        raise SettingsError(f"{source}: must hold one YAML document, not several")
    return documents[0] if documents else None


def _has_unquoted_braces(text: bytes, line: int) -> bool:
    return any(re.match(rb"[^'\"]*\{", each) for each in text.splitlines()[line : line + 1])


class _Verbatim(str):
    """A variable's value, in which `${` means nothing."""


def _override(tree: dict[str, Any], variable: str, text: str) -> str:
    """Puts a variable's value into the tree, and returns the path of its setting."""
    *groups, last = variable.removeprefix(VARIABLE_PREFIX).split("__")
    kind: Any = Settings
    path: list[str] = []
    for word in groups:
        name = _name_for(word, tree, kind, path)
        kind = _child(kind, name, tree)
        # A copy, since an alias may share the group with places that the variable does not name.
        tree[name] = dict(tree[name]) if isinstance(tree.get(name), dict) else {}
        tree = tree[name]
        path.append(name)
    name = _name_for(last, tree, kind, path)
    kind = _child(kind, name, tree)
    if text.strip() in ("", "null") and _options(kind) != [str]:
        tree[name] = None
    elif _is_group(kind) or (_is_list(kind) and _YAML_LIST.fullmatch(text.strip())):
        tree[name] = _parse(os.fsencode(text), variable)
    elif _is_list(kind):
        tree[name] = [_Verbatim(item.strip()) for item in text.split(",")]
    else:
        tree[name] = _Verbatim(text)
    return ".".join([*path, name])


def _name_for(word: str, siblings: Iterable[str], kind: Any, path: list[str]) -> str:
    """Finds the name that a word of a variable means.

    A variable's name cannot hold `-` or `.`, so `MY_LINKS` also stands for `my-links`.
    """
    if _models(kind):
        return word.lower()
    matches = [name for name in siblings if re.sub("[-.]", "_", name.upper()) == word.upper()]
    if word in matches:
        return word
    if len(matches) > 1:
        raise SettingsError(f"{'.'.join(path)}: {word} could mean any of {', '.join(matches)}")
    if matches:
        return matches[0]
    name = word.lower() if word.isupper() else word
    return name.replace("_", "-") if path[-1:] == ["headers"] else name


def _prepare(
    value: Any, kind: Any, path: str, environ: Mapping[str, str], problems: list[str]
) -> Any:
    """Expands variables, reports unknown names, and gives an empty group its defaults."""
    if isinstance(value, str):
        return _expand(value, path, environ, problems)
    if isinstance(value, list):
        return [
            _prepare(item, None, f"{path}.{index}", environ, problems)
            if isinstance(item, str)
            else item
            for index, item in enumerate(value)
        ]
    if not isinstance(value, dict) or not _is_group(kind):
        return value
    models = _models(kind, value)
    allowed = dict.fromkeys(name for model in models for name in model.model_fields)
    prepared: dict[str, Any] = {}
    for name, item in value.items():
        # With no space after its colon, a secret would be a part of the name.
        here = f"{path}.{re.split('[:= ]', name)[0] if models else name}".removeprefix(".")
        child = _child(kind, name, value)
        if models and name not in allowed:
            # Under an unknown `type`, that is the one thing to report.
            if len(models) == 1 or "type" not in value:
                problems.append(f"{here}: {_unknown(name, allowed)}")
        elif item in (None, {}) and not models and _is_group(child):
            prepared[name] = {}
        elif item not in (None, {}) or NoneType in _options(child):
            prepared[name] = _prepare(item, child, here, environ, problems)
        elif not (_is_group(child) or (_is_list(child) and item is None)):
            prepared[name] = item
    return prepared


def _expand(text: str, path: str, environ: Mapping[str, str], problems: list[str]) -> str:
    def replace(reference: re.Match[str]) -> str:
        name, fallback = reference.groups()
        if reference[0] == "$${":
            return "${"
        if name is None:
            problems.append(f"{path}: write ${{NAME}}, ${{NAME:-default}}, or $${{ for a plain ${{")
        elif fallback is not None:
            return environ.get(name) or fallback
        elif name not in environ:
            problems.append(f"{path}: the variable {name} is not set")
        return environ.get(name, "")

    return str(text) if isinstance(text, _Verbatim) else _REFERENCE.sub(replace, text)


def _unknown(name: str, allowed: Iterable[str]) -> str:
    if re.search("[:= ]", name):
        return "write `name: value`, with a colon and a space"
    guesses = difflib.get_close_matches(name.lower(), allowed, n=1)
    guess = f"did you mean `{guesses[0]}`? " if guesses else ""
    return f"unknown setting; {guess}allowed: {', '.join(allowed)}"


def _describe(error: ErrorDetails, tree: Any) -> str:
    path = []
    # pydantic adds a step for the form that an outbox's table has.
    steps = (step for step in error["loc"] if step not in ("[text]", "[group]"))
    for step in steps:
        path.append(str(step))
        tree = tree.get(step) if isinstance(tree, dict) else None
        if isinstance(tree, dict) and "type" in tree and step in ("origin", "fallback"):
            next(steps, None)  # pydantic adds the origin's type as a step.
    context = error.get("ctx", {})
    message = re.sub(r"^(Input|String|Value|List|Dictionary) should", "must", error["msg"])
    match error["type"]:
        case "value_error":
            message = str(context["error"])
            # A check of several settings leads with the one that it blames.
            if blamed := re.match(r"([\w.-]+): (.*)", message):
                path.append(blamed[1])
                message = blamed[2]
        case "union_tag_invalid":
            path.append("type")
            message = f"must be one of {context['expected_tags']}"
        case "union_tag_not_found":
            path.append("type")
            message = "is required, such as `http` or `grpc`"
        case "missing":
            message = "is required"
        case "model_type" | "model_attributes_type" | "dict_type":
            message = "must be a group of `name: value` settings"
        case "string_type" if isinstance(error["input"], dict):
            message = "must be text; a value that starts with { needs quotes"
    if path[-1:] == ["[key]"]:
        path.pop()
        message = f"the name {message}"
    return f"{'.'.join(path) or 'settings'}: {message}"


def _credit(problem: str, sources: Mapping[str, str]) -> str:
    """Names the variables behind a wrong setting, which the file does not show."""
    path = problem.partition(": ")[0] + "."
    names = [
        name
        for setting, name in sources.items()
        if path.startswith(f"{setting}.") or f"{setting}.".startswith(path)
    ]
    return f"{problem} (from {', '.join(names)})" if names else problem


def _options(kind: Any) -> list[Any]:
    """The plain types that an annotation allows."""
    if get_origin(kind) is Annotated:
        return _options(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [option for member in get_args(kind) for option in _options(member)]
    return [kind]


def _models(kind: Any, value: Mapping[str, Any] | None = None) -> list[type[BaseModel]]:
    """The groups of settings that an annotation allows, narrowed by the value's `type`."""
    models = [each for each in _options(kind) if hasattr(each, "model_fields")]
    chosen = [
        model
        for model in models
        if value
        and "type" in model.model_fields
        and value.get("type") in get_args(model.model_fields["type"].annotation)
    ]
    return chosen or models


def _child(kind: Any, name: str, value: Mapping[str, Any]) -> Any:
    """The annotation of one name inside a group; None if it is unknown."""
    for model in _models(kind, value):
        if name in model.model_fields:
            return model.model_fields[name].annotation
    return next((get_args(each)[1] for each in _options(kind) if get_origin(each) is dict), None)


def _is_group(kind: Any) -> bool:
    return bool(_models(kind)) or any(get_origin(each) is dict for each in _options(kind))


def _is_list(kind: Any) -> bool:
    return any(get_origin(each) is list for each in _options(kind))


# Where a running sidecar's settings come from.


POLL_INTERVAL = 0.5


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """Returns a file's stamp.

    Changes with a file's content. It follows links, which is how a ConfigMap is updated.
    """
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size


class SettingsSource:
    def __init__(self, path: Path | None, environ: Mapping[str, str]) -> None:
        self._path = path
        self._environ = environ
        self._stamp: tuple[int, ...] | None = None

    def load(self) -> Settings:
        self._stamp = stamp_of(self._path) if self._path else None
        return load_settings(self._path, self._environ)

    async def wait_for_change(self) -> None:
        """Returns once the file differs from what was loaded, and is no longer being written."""
        seen = self._stamp
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            before, seen = seen, stamp_of(self._path) if self._path else None
            if before == seen != self._stamp:
                return
