"""Picks the tests and benchmarks that a change can affect, from the import graph, and runs them."""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import grimp

PACKAGES = ("ditfuse", "tests", "benchmarks", "tools")
DOCS_TESTS = "tests/docs/"
# These run the manual's code, pickles and `patch`, whose imports no graph can see.
BY_NAME = (DOCS_TESTS, "tests/stored/", "tests/cli/", "tests/patching/")


def changed_files(base: str) -> list[str]:
    """All that differs from where this branch left `base`. A rename counts under both names."""

    def git(*arguments: str) -> str:
        return subprocess.run(
            ["git", *arguments], check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    tracked = git(
        "diff", "--name-only", "--no-renames", "-z", git("merge-base", base, "HEAD").strip()
    )
    untracked = git("ls-files", "--others", "--exclude-standard", "-z")
    return sorted(set(filter(None, (tracked + untracked).split("\0"))))


def _module(path: str) -> str:
    return ".".join(PurePosixPath(path.removeprefix("src/")).with_suffix("").parts)


def _is_runnable(path: str) -> bool:
    folder, name = PurePosixPath(path).parts[0], PurePosixPath(path).name
    return name.endswith(".py") and name.startswith(
        {"tests": "test_", "benchmarks": "bench_"}.get(folder, "/")
    )


def _runnable() -> list[str]:
    paths = (path for folder in ("tests", "benchmarks") for path in Path(folder).rglob("*.py"))
    return sorted(filter(_is_runnable, (path.as_posix() for path in paths)))


def _is_documentation(path: str) -> bool:
    return path.endswith(".md") or path.startswith(("docs/", "examples/"))


def _reason_for_everything(path: str, graph: grimp.ImportGraph) -> str | None:
    module = _module(path)
    if not path.endswith(".py") or module.split(".")[0] not in PACKAGES:
        return "is a dependency list, configuration or an unknown file"
    if module.endswith(("__init__", "__main__", "conftest")):
        return "is loaded without being imported"
    if module not in graph.modules:
        return "is gone, so what imported it is unknown"
    if module.startswith("ditfuse.runtime."):
        return "is part of the runtime"
    if module.startswith("ditfuse.kernels.stages."):
        return "is a shared stage"
    if module.startswith(("ditfuse.patching.", "ditfuse.stored")):
        return "is reached by name, through `patch` or a pickle"
    return None


def select(changed: Iterable[str]) -> dict[str, str]:
    """Each chosen file with the first reason for it. The working directory is the repository."""
    sys.path[:0] = [str(Path.cwd()), str(Path.cwd() / "src")]
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    runnable = _runnable()
    chosen: dict[str, str] = {}
    for path in changed:
        if _is_documentation(path):
            found = {
                file: f"runs the docs, and {path} changed"
                for file in runnable
                if file.startswith(DOCS_TESTS)
            }
        elif _is_runnable(path) and path not in runnable:
            found = {}
        elif reason := _reason_for_everything(path, graph):
            found = dict.fromkeys(runnable, f"{path} {reason}")
        else:
            found = {path: "changed"} if path in runnable else {}
            for file in runnable:
                if file != path and (
                    chain := graph.find_shortest_chain(_module(file), _module(path))
                ):
                    found[file] = "imports " + " -> ".join(chain[1:])
                elif path.startswith("src/") and file.startswith(BY_NAME):
                    found[file] = f"runs code that names the source, and {path} changed"
        chosen = found | chosen
    return dict(sorted(chosen.items()))


def needs_gpu(chosen: Iterable[str]) -> bool:
    return any(not file.startswith((DOCS_TESTS, "tests/tools/", "tests/cli/")) for file in chosen)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.affected", description=__doc__)
    parser.add_argument("base", help="the git revision to compare with")
    parser.add_argument("action", choices=["list", "test", "bench", "needs-gpu"])
    given = parser.parse_args()
    try:
        chosen = select(changed_files(given.base))
    except subprocess.CalledProcessError:
        if not re.fullmatch("[0-9a-f]{40}", given.base):
            parser.error(f"cannot compare with {given.base!r}")
        # A first push names a commit of zeros, and a force push one that may be gone.
        chosen = dict.fromkeys(_runnable(), f"{given.base[:7]} is not there to compare with")
    if given.action == "needs-gpu":
        print(str(needs_gpu(chosen)).lower())
        return 0
    folder, command = {
        "list": ("", []),
        "test": ("tests/", ["pytest", "-n", "auto", "--dist", "worksteal"]),
        "bench": ("benchmarks/", ["benchmarks"]),
    }[given.action]
    files = [file for file in chosen if file.startswith(folder)]
    print(
        "\n".join(f"{file}: {chosen[file]}" for file in files) or "Nothing is affected.", flush=True
    )
    return subprocess.call([sys.executable, "-m", *command, *files]) if command and files else 0


if __name__ == "__main__":
    sys.exit(main())
