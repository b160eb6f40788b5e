"""The wheel's build hook. With PANNIER_COMPILE=1, mypyc compiles the daemon's busy modules.

The source stays in the wheel, and Python prefers a compiled module to the file beside it.
"""

import ast
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = Path(__file__).resolve().parents[1] / "sidecar" / "pannier_sidecar"
# What runs for each read or write. The rest would only lengthen the build.
MODULES = (
    "cache/**/*.py",
    "config/templates.py",
    "episodes.py",
    "fleet/l2.py",
    "fleet/log/appender.py",
    "fleet/log/batch.py",
    "fleet/log/entries.py",
    "fleet/log/follower.py",
    "fleet/log/writer.py",
    "fleet/records.py",
    "fleet/redis/connection.py",
    "origins/breaker.py",
    "origins/gateway.py",
    "origins/grpc_source.py",
    "origins/http_*.py",
    "origins/origin_queue.py",
    "origins/pacing.py",
    "origins/source.py",
    "rate_limiter.py",
    "redis_proxy/client.py",
    "redis_proxy/commands.py",
    "redis_proxy/conversation.py",
    "redis_proxy/copies.py",
    "redis_proxy/forecast.py",
    "redis_proxy/framer.py",
    "redis_proxy/link.py",
    "rpc/handlers.py",
    "rpc/read_stream.py",
    "rpc/reads.py",
    "rpc/replies.py",
    "rpc/requests.py",
    "rpc/reuse.py",
    "rpc/transport/budget.py",
    "rpc/transport/call.py",
    "rpc/transport/connection.py",
    "rpc/transport/deadlines.py",
    "rpc/transport/interface.py",
    "rpc/transport/scheduler.py",
    "rpc/transport/sender.py",
    "rpc/transport/wire.py",
    "rpc/writes.py",
)
RUN_PATH = re.compile(r"-Wl,--?rpath[,=]")


class CompileHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """mypyc checks the types as it compiles, so it needs those of the daemon's libraries."""
        if not is_wanted():
            return []
        project = self.metadata.core
        return [*project.dependencies, *project.optional_dependencies["compile"]]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not is_wanted():
            return
        if version == "editable":
            raise ValueError("PANNIER_COMPILE=1 cannot go with an editable install")
        self._scratch = tempfile.TemporaryDirectory()
        built = Path(self._scratch.name, "lib")
        command = [sys.executable, __file__, self._scratch.name]
        run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        # mypyc only warns where it changes a meaning, as when it makes a list of a generator.
        if run.returncode or ": warning:" in run.stdout:
            raise RuntimeError(f"the daemon does not compile cleanly:\n{run.stdout}")
        for file in built.rglob("*.so"):
            build_data["force_include"][str(file)] = str(file.relative_to(built))
        build_data["pure_python"], build_data["infer_tag"] = False, True


def is_wanted() -> bool:
    value = os.environ.get("PANNIER_COMPILE") or "0"
    if value not in ("0", "1"):
        raise ValueError(f"PANNIER_COMPILE is 0 or 1, not {value!r}")
    return value == "1"


def sources() -> list[Path]:
    files = {file for pattern in MODULES for file in PACKAGE.glob(pattern)}
    return sorted(file for file in files if file.name != "__init__.py")


def check_awaits(file: Path) -> None:
    """Refuses to wait while an exception is handled: mypyc would show it to every other task."""
    for node in ast.walk(ast.parse(file.read_text())):
        waits: list[ast.AST] = []
        if isinstance(node, ast.Try):
            inside = [each for part in node.handlers + node.finalbody for each in ast.walk(part)]
            waits = [each for each in inside if isinstance(each, ast.Await)]
        elif isinstance(node, ast.AsyncWith):
            # Leaving a timeout never waits.
            waits = [i for i in node.items if not ast.unparse(i).startswith("asyncio.timeout(")]
        if waits:
            sys.exit(f"{file}:{node.lineno}: compiled code may not wait in `except` or `finally`")


def check_exception_names(file: Path) -> None:
    """Refuses one name for two kinds of exception: mypyc would check each for the first's type."""
    for function in ast.walk(ast.parse(file.read_text())):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            kinds: dict[str, str] = {}
            for node in ast.walk(function):
                if isinstance(node, ast.ExceptHandler) and node.name and node.type:
                    kind = ast.unparse(node.type)
                    if kinds.setdefault(node.name, kind) != kind:
                        sys.exit(f"{file}:{node.lineno}: `{node.name}` names another exception too")


def check_exception_properties(files: list[Path]) -> None:
    """Refuses a property of an exception: mypyc looks for it in a table that exceptions lack."""
    nodes = [(file, node) for file in files for node in ast.walk(ast.parse(file.read_text()))]
    classes = [(file, node) for file, node in nodes if isinstance(node, ast.ClassDef)]
    bases = {node.name: [ast.unparse(base) for base in node.bases] for _, node in classes}

    def is_exception(name: str) -> bool:
        return name.endswith(("Exception", "Error")) or any(map(is_exception, bases.get(name, ())))

    for file, node in classes:
        methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
        decorators = [ast.unparse(each) for method in methods for each in method.decorator_list]
        if "property" in decorators and is_exception(node.name):
            sys.exit(f"{file}:{node.lineno}: a compiled exception may not have a property")


def compile_into(scratch: Path) -> None:
    """Leaves the compiled modules in `scratch`/lib."""
    from mypyc.build import mypycify
    from setuptools import Distribution
    from setuptools.command.build_ext import build_ext

    class InParallel(build_ext):
        """setuptools would compile one library's files in turn."""

        def build_extensions(self) -> None:
            compile_files = self.compiler.compile

            def compile_each(files: list[str], **options: Any) -> list[str]:
                with ThreadPoolExecutor(self.parallel) as pool:
                    return list(pool.map(lambda file: compile_files([file], **options)[0], files))

            self.compiler.compile = compile_each
            # pyenv's Pythons would have every user's loader search a folder of this machine.
            linker = self.compiler.linker_so
            self.compiler.linker_so = [each for each in linker if not RUN_PATH.match(each)]
            super().build_extensions()

    for file in sources():
        check_awaits(file)
        check_exception_names(file)
    check_exception_properties(sources())
    os.chdir(PACKAGE.parents[1])
    extensions = mypycify(
        [os.path.relpath(file) for file in sources()],
        opt_level="2",
        debug_level="0",
        multi_file=True,
        group_name=PACKAGE.name,
        target_dir=str(scratch / "c"),
    )
    build = InParallel(Distribution({"ext_modules": extensions}))
    build.build_lib, build.build_temp = str(scratch / "lib"), str(scratch / "objects")
    build.parallel = os.cpu_count()
    build.ensure_finalized()
    build.run()


if __name__ == "__main__":
    compile_into(Path(sys.argv[1]))
