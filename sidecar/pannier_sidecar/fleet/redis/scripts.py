"""The Lua scripts, each joined from its own file and the files that it builds on."""

import hashlib
import re
from importlib.resources import files

_FUNCTION = re.compile(r"^local function (\w+)\(.*?^end$", re.MULTILINE | re.DOTALL)
_COMMENT = re.compile(r"^ *--.*", re.MULTILINE)


def _without_unused_functions(source: str) -> str:
    """Leaves out the functions that nothing calls, since Lua makes each anew on every run."""
    # A function is used only below its definition, so one pass from the end finds them all.
    for function in reversed(list(_FUNCTION.finditer(source))):
        below = source[function.end() :]
        if not re.search(rf"\b{function[1]}\b", below):
            source = source[: function.start()] + below
    return source


class Script:
    def __init__(self, *names: str, allow_oom: bool = False) -> None:
        folder = files("pannier_sidecar.fleet") / "lua"
        texts = [(folder / f"{name}.lua").read_text("utf-8") for name in ("clock", *names)]
        code = _without_unused_functions(_COMMENT.sub("", "\n".join(texts)))
        lines = [line.strip() for line in code.splitlines()]
        # Redis reads a script's flags from its first line only.
        lines.sort(key=lambda line: not line.startswith("#!"))
        if allow_oom:
            lines[0] = "#!lua flags=allow-oom"
        self.source = "\n".join(line for line in lines if line)
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


DELETE = Script("value", "writing", "delete")
HEARTBEAT = Script("log", "log_page", "roll_call", "heartbeat")
READ_LOG = Script("log", "log_page", "read_log")
SNAPSHOT = Script("log", "snapshot")
REPLAY = Script("log", "log_page", "replay")
READ_MARKS = Script("log", "read_marks")
TRIM = Script("log", "log_page", "trim")
COUNT_LOST = Script("log", "count_lost")
MEMBERS = Script("members")
TAKE = Script("take")
ELECT = Script("elect")
WATERMARK = Script("watermark")
REPORT_HOT = Script("report_hot")
READ_HASH = Script("read_hash")
READ_CLOCK = Script("read_clock")
