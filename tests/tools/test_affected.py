"""The rules, on a git repository that holds a copy of this one's Python files."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tools import affected

ROOT = Path(affected.__file__).parents[1]
EVERYTHING = {
    path.relative_to(ROOT).as_posix()
    for path in (*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("benchmarks/**/bench_*.py"))
}


class Repository:
    def __init__(self, root):
        self.root = root
        for folder in ("src/ditfuse", "tests", "benchmarks", "tools"):
            shutil.copytree(
                ROOT / folder, root / folder, ignore=shutil.ignore_patterns("__pycache__")
            )
        (root / ".gitignore").write_text("__pycache__/\n")
        self.git("init"), self.commit(), self.git("tag", "base")

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(
            ["git", *identity, *arguments], cwd=self.root, check=True, capture_output=True
        )

    def commit(self):
        self.git("add", "-A"), self.git("commit", "-m", "change")

    def edit(self, path, text="\n# edited\n"):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        with (self.root / path).open("a") as file:
            file.write(text)

    def run(self, action, base="base"):
        command = [sys.executable, "-m", "tools.affected", base, action]
        return subprocess.run(command, cwd=self.root, capture_output=True, text=True)

    def chosen(self):
        result = self.run("list")
        assert result.returncode == 0, result.stderr
        return dict(line.split(": ", 1) for line in result.stdout.splitlines() if ": " in line)


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)


def test_no_change_picks_nothing(repository):
    assert repository.run("test").stdout == "Nothing is affected.\n"


def test_a_recipe_picks_its_family(repository):
    repository.edit("src/ditfuse/models/denoisers/wan.py")
    repository.commit()
    chosen = repository.chosen()
    assert "runs code that names the source" in chosen["tests/docs/test_docs.py"]
    by_import = {file: why for file, why in chosen.items() if not file.startswith(affected.BY_NAME)}
    own = ["benchmarks/models/denoisers/bench_wan.py", "tests/models/denoisers/test_wan.py"]
    own += [
        "benchmarks/models/denoisers/bench_relatives.py",
        "tests/models/denoisers/test_relatives.py",
    ]
    due = dict.fromkeys(own, "imports ditfuse.models.denoisers.wan")
    for name in ("wan_vace", "skyreels_v2"):
        files = (
            f"benchmarks/models/denoisers/bench_{name}.py",
            f"tests/models/denoisers/test_{name}.py",
        )
        why = f"imports ditfuse.models.denoisers.{name} -> ditfuse.models.denoisers.wan"
        due |= dict.fromkeys(files, why)
    assert by_import == due
    assert repository.run("needs-gpu").stdout == "true\n"


@pytest.mark.parametrize(
    "path", ["src/ditfuse/ops/activation.py", "src/ditfuse/kernels/activation.py"]
)
def test_an_op_picks_its_tests_benchmarks_and_recipes(repository, path):
    repository.edit(path)
    chosen = repository.chosen().keys()
    assert {
        "tests/ops/test_activation.py",
        "benchmarks/ops/bench_activation.py",
        "tests/models/denoisers/test_flux2.py",
    } <= chosen
    assert (
        not {
            "tests/ops/head/test_qk_norm_rope.py",
            "benchmarks/ops/bench_layout.py",
            "tests/kernels/stages/test_reducers.py",
        }
        & chosen
    )


@pytest.mark.parametrize(
    "path",
    [
        "src/ditfuse/kernels/stages/reducers.py",
        "src/ditfuse/runtime/overlap.py",
        "src/ditfuse/patching/recipe.py",
        "pyproject.toml",
        "tests/conftest.py",
        "what.py",
    ],
)
def test_shared_and_unknown_files_pick_everything(repository, path):
    repository.edit(path)
    assert repository.chosen().keys() == EVERYTHING


def test_docs_pick_only_their_examples(repository):
    for path in ("README.md", "docs/new page.md", "examples/block.py"):
        repository.edit(path)
    assert repository.chosen().keys() == {"tests/docs/test_docs.py"}
    assert repository.run("needs-gpu").stdout == "false\n"


def test_a_renamed_test_runs_under_its_new_name_and_a_deleted_one_does_not(repository):
    repository.git("mv", "tests/ops/test_layout.py", "tests/ops/test_moves.py")
    repository.git("rm", "tests/ops/head/test_qk_norm_rope.py")
    assert repository.chosen() == {"tests/ops/test_moves.py": "changed"}


@pytest.mark.parametrize(
    "command",
    [
        ("rm", "src/ditfuse/models/denoisers/wan.py"),
        ("mv", "src/ditfuse/models/denoisers/wan.py", "src/ditfuse/models/denoisers/w.py"),
    ],
)
def test_a_module_that_is_gone_picks_everything(repository, command):
    repository.git(*command)
    assert repository.chosen().keys() == EVERYTHING


def test_an_untracked_test_runs_and_its_failure_shows(repository):
    (repository.root / "tests/conftest.py").unlink()  # It would only add start-up time.
    repository.commit(), repository.git("tag", "-f", "base")
    repository.edit("tests/ops/test_new.py", "def test_new():\n    assert 1 == 2\n")
    result = repository.run("test")
    assert result.returncode == 1
    assert "tests/ops/test_new.py: changed" in result.stdout and "1 failed" in result.stdout


def test_an_unknown_base_is_an_error(repository):
    result = repository.run("list", "nowhere")
    assert result.returncode == 2 and "cannot compare with 'nowhere'" in result.stderr


@pytest.mark.parametrize("commit", ["0" * 40, "ab" * 20], ids=["a first push", "a force push"])
def test_a_commit_that_is_not_there_picks_everything(repository, commit):
    lines = repository.run("list", commit).stdout.splitlines()
    assert {line.partition(": ")[0] for line in lines} == EVERYTHING
