import random
import re

import pytest

from pannier_sidecar.config.load import SettingsError, load_settings
from pannier_sidecar.config.settings import Settings

SECRET = "hunter2"
FILE = """\
l1:
  max_bytes: 64Mi  # Café.
namespaces:
  my-links:
    ttl: 1h30m
    origin:
      type: http
      url: http://127.0.0.1:1/links/{key}
      headers: {X-Api-Key: first}
"""


@pytest.fixture
def load(tmp_path):
    def load(content="l1:", **environ):
        path = tmp_path / "pannier.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(path, environ)

    return load


def origin(settings):
    return f"namespaces: {{a: {{origin: {{{settings}}}}}}}"


def http(settings):
    return origin(f"type: http, url: 'http://h/{{key}}', {settings}")


@pytest.mark.parametrize("content", ["l1:\nredis: null\nnamespaces:\n", "namespaces: {}"])
def test_an_empty_group_means_the_defaults(load, content):
    assert load(content) == load_settings(None, {}) == Settings()


@pytest.mark.parametrize(
    "content", ["", " \n", "# Nothing.\n", "\ufeff", b"\xff\xfe", "null", "~", "---\n...\n", "{}"]
)
def test_an_empty_file_is_refused_whatever_the_variables_hold(load, content):
    with pytest.raises(SettingsError, match=r"pannier.yaml: is empty$"):
        load(content, PANNIER__LOG_LEVEL="info")


@pytest.mark.parametrize(
    ("content", "variables"),
    [
        ("redis:\n  # url: redis://a", {}),
        ("redis: {}", {}),
        ("redis: ${REDIS}", {"REDIS": ""}),
        ("redis: {url: '${URL}'}", {"URL": ""}),
        ("redis: {url: 'redis://${HOST}:1'}", {"HOST": ""}),
        ("redis: {url: 'redis://a'}", {"PANNIER__REDIS__URL": ""}),
    ],
)
def test_a_redis_that_was_left_blank_is_not_taken_for_none(load, content, variables):
    with pytest.raises(SettingsError, match="redis"):
        load(content, **variables)


def test_a_namespace_needs_no_body(load):
    namespaces = load("namespaces:\n  a:\n  b: {}\n").namespaces
    assert namespaces == dict.fromkeys("ab", Settings().namespaces["default"])


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n"),
        f"\n\n---\n{FILE}\n---\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(load, saved):
    assert load(saved) == load(FILE) != Settings()


def test_yaml_retypes_no_text(load):
    settings = load(
        "namespaces:\n"
        "  no: {schema_version: 1.10, tags: [no, 010, 1:30, 2027-01-01, =], ttl: 010}\n"
        "  null:\n"
        "redis: {url: 'redis://h', cluster: no, password: 0x10}"
    )
    namespace = settings.namespaces["no"]
    assert list(settings.namespaces) == ["no", "null"]
    assert (namespace.schema_version, namespace.ttl) == ("1.10", 10)
    assert namespace.tags == ["no", "010", "1:30", "2027-01-01", "="]
    assert settings.redis.cluster is False
    assert settings.redis.password.get_secret_value() == "0x10"


def test_a_variable_overrides_only_one_use_of_an_anchor(load):
    content = "namespaces:\n  a: &a {ttl: 1}\n  b: *a\n  c: {<<: *a, ttl: 3}\n"
    settings = load(content, PANNIER__NAMESPACES__B__TTL="2")
    assert [namespace.ttl for namespace in settings.namespaces.values()] == [1, 2, 3]


def test_references_are_expanded_once_and_never_parsed(load):
    settings = load(
        "redis:\n  url: redis://${HOST}:${PORT:-7}\n  password: ${PASSWORD}\n  username: $${a}$b",
        HOST="h",
        PASSWORD="a: #b ${HOST}\n",
    )
    assert settings.redis.url.get_secret_value() == "redis://h:7"
    assert settings.redis.password.get_secret_value() == "a: #b ${HOST}\n"
    assert settings.redis.username == "${a}$b"


def test_variables_override_the_file(load):
    settings = load(
        FILE + "redis: {url: '${UNSET}'}",
        PANNIER__L1__MAX_BYTES="1GB",
        PANNIER__REDIS="",
        PANNIER__NAMESPACES__MY_LINKS__ORIGIN__TIMEOUT="250ms",
        PANNIER__NAMESPACES__MY_LINKS__ORIGIN__HEADERS__X_API_KEY="${second}{\n",
        PANNIER__NAMESPACES__MY_LINKS__KEY="{second}:{sku}",
        PANNIER__NAMESPACES__NEW_ONE__TAGS="{key}, b",
        PANNIER_PORT="tcp://a-service:7420",
    )
    links = settings.namespaces["my-links"]
    assert (settings.l1.max_bytes, settings.redis) == (10**9, None)
    assert (links.ttl, links.origin.timeout) == (5400, 0.25)
    assert links.origin.headers["X-Api-Key"].get_secret_value() == "${second}{"
    assert settings.namespaces["new_one"].tags == ["{key}", "b"]


@pytest.mark.parametrize(
    "written",
    ["[::1]:1,unix:///a", '["[::1]:1", "unix:///a"]', "- '[::1]:1'\n- unix:///a"],
)
def test_a_variable_holds_a_list(load, written):
    assert load(PANNIER__LISTEN=written).listen == ["[::1]:1", "unix:///a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("l1: {max_byte: 1}", "l1.max_byte: unknown setting; did you mean `max_bytes`"),
        ("l1: {max_bytes: lots}", "l1.max_bytes: must be a size such as"),
        ("l1: 5", "l1: must be a group"),
        ("transport: tcp", "transport: must be 'nghttp2' or 'grpcio'"),
        ("listen: [0.0.0.0:7420]", "listen.0: must be a loopback address"),
        ("shutdown_grace: 1:30", "shutdown_grace: must be a duration"),
        ("shutdown_grace:", "shutdown_grace: must be a duration"),
        ("l1: {}\nl1: {}", "line 2, column 1: `l1` is given twice"),
        ("l1:\n\tmax_bytes: 1", "indent with spaces"),
        ("- a", "must hold `name: value` lines"),
        ("l1: {}\n---\nl1: {}", "one YAML document"),
        ("l1: &a {b: *a}", "l1.b: unknown setting"),
        ("l1: " + "[" * 5000, "nested too deeply"),
        (b"# caf\xe9\n", "is not UTF-8"),
        ("redis: {}", "redis.url: is required"),
        ("redis:\n  url: ${NOPE}", "redis.url: the variable NOPE is not set"),
        ("redis:\n  url: ${NOPE", "redis.url: write ${NAME}"),
        ("namespaces: {'a:b': {}}", "namespaces.a:b: the name must match"),
        ("namespaces:\n  a:\n    key: {id}", "namespaces.a.key: must be text; a value that"),
        ("namespaces:\n  a:\n    key: {a}/{b}", "quote"),
        ("namespaces: {a: {tags: ['{b}']}}", "namespaces.a.tags: uses a part that `key` does not"),
        ("namespaces: {a: {channel: c}}", "namespaces.a.channel: needs `redis`"),
        ("namespaces: {a: {key_pattern: '('}}", "namespaces.a.key_pattern: must be a valid reg"),
        (origin("type: ftp, path: a"), "namespaces.a.origin.type: must be one of 'http', 'grpc'"),
        (origin("url: a"), "namespaces.a.origin.type: is required"),
        (origin("type: http"), "namespaces.a.origin.url: is required"),
        (origin("type: http, url: 'http://h/a'"), "namespaces.a.origin.url: needs {key}"),
        (origin("type: http, url: 'http://{key}.h/'"), "never the host"),
        (origin("type: http, url: 'http://h{key}'"), "never the host"),
        (origin("type: http, url: 'http://h/{id}'"), "origin.url: uses a part that `key` does"),
        (origin("type: http, url: 'http://h/#{key}'"), "no space or #"),
        (origin("type: grpc, target: 'h:1', url: a"), "namespaces.a.origin.url: unknown setting"),
        (origin("type: grpc, target: 'h:1', headers: {a: '{key}'}"), "one call carries many keys"),
        (http("timeout: 0"), "namespaces.a.origin.timeout: must be at least 1ms"),
        (http("headers: {Content-Length: 1}"), "origin.headers.Content-Length: is set by"),
        (http("tls: {}"), "namespaces.a.origin.tls: needs an https:// url"),
        (http(f"tls: {{ca_file: '{__file__}'}}"), "namespaces.a.origin.tls: needs readable PEM"),
    ],
)
def test_an_error_names_the_setting_and_the_cure(load, content, message):
    with pytest.raises(SettingsError) as raised:
        load(content)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_every_wrong_setting_is_reported_with_its_variable(load):
    with pytest.raises(SettingsError) as raised:
        load("transport: tcp", PANNIER__L1__MAX_BYTE="1", PANNIER__SHUTDOWN_GRACE="soon")
    lines = dict(line.split(": ", 1) for line in str(raised.value).splitlines())
    assert lines.keys() == {"transport", "l1.max_byte", "shutdown_grace"}
    assert lines["shutdown_grace"].endswith("(from PANNIER__SHUTDOWN_GRACE)")


@pytest.mark.parametrize(
    "content",
    [
        f"redis: {{url: 'redis://u:{SECRET}@h:port'}}",
        f"redis: redis://u:{SECRET}@h",
        f"redis:\n  password: *{SECRET}",
        f"redis:\n  password: !{SECRET}",
        f"redis:\n  password: !!int {SECRET}",
        f"redis:\n  password: !!bool {SECRET}",
        f"redis:\n  password: '{SECRET}",
        f"redis:\n  password: {SECRET}: a",
        f"redis:\n  password:{SECRET}\n",
        f"redis: {{password:{SECRET}}}",
        f"redis:\n  passwrd: {SECRET}",
        origin(f"type: http, url: 'http://u:{SECRET}/@h/{{key}}'"),
        http(f'headers: {{A: "{SECRET}\\nb"}}'),
        http(f"headers: {{A: '{{{SECRET}}}'}}"),
    ],
)
def test_an_error_never_shows_a_secret(load, content):
    with pytest.raises(SettingsError) as raised:
        load(content)
    assert SECRET not in str(raised.value)


def test_the_settings_print_without_their_secrets(load):
    settings = load(
        origin(f"type: http, url: 'http://u:{SECRET}@h/{{key}}', headers: {{A: {SECRET}}}")
    )
    assert SECRET not in repr(settings) + settings.model_dump_json()


def test_a_damaged_file_or_variable_loads_or_is_explained(load):
    rng = random.Random(1)
    junk = [
        *"{}[]:,&*!|>'\"%#-?~\n\t\0 ",
        "${",
        "null",
        "<<: ",
        "!!map ",
        "&a ",
        "*a",
        "- ",
        "\\ud800",
    ]
    words = ["L1", "NAMESPACES", "MY_LINKS", "ORIGIN", "TYPE", "HEADERS", "LISTEN", "TLS", ""]
    refused = 0
    for _ in range(500):
        pieces = re.split(r"(\W)", FILE)
        for _ in range(rng.randint(1, 3)):
            pieces[rng.randrange(len(pieces))] = rng.choice(junk)
        variable = "PANNIER__" + "__".join(rng.choices(words, k=rng.randint(1, 4)))
        environ = {variable: "".join(rng.choices(junk, k=2))} if rng.random() < 0.5 else {}
        try:
            load(FILE if environ else "".join(pieces), **environ)
        except SettingsError:
            refused += 1
    assert 250 < refused < 500


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SettingsError, match=r"nope\.yaml: No such file"):
        load_settings(tmp_path / "nope.yaml", {})
