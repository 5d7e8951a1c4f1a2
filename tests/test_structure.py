"""The shape of the source: the direction of imports, and one meaning for each name."""

import ast
import re
import tomllib
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from benchmarks.mutations import MUTATIONS

ROOT = Path(__file__).parents[1]
# From the bottom up, as in docs/architecture.md. A module imports only from its own line and from those above it here.
ORDER = [
    "trainer.errors trainer.units trainer.files trainer.environment trainer.tables trainer.families",
    "trainer.step_size trainer.plan trainer.limits",
    "trainer.private",
    "trainer.layout",
    "trainer.resilience",
    "trainer.models",
    "trainer.data trainer.capacity",
    "trainer.comm trainer.batch",
    "trainer.state",
    "trainer.blocks",
    "trainer.checkpoint",
    "trainer.engine",
    "trainer.checks",
    "trainer.api trainer.inside",
    "trainer.workers",
    "trainer.verify",
    "trainer.run",
    "trainer",
    "profiles",
    "autotune.strategy",
    "autotune.study",
    "autotune.cost",
    "autotune.planner",
    "autotune.report",
    "autotune.job",
    "autotune.tuner autotune.export autotune.goodput autotune.dashboard",
    "autotune.training",
    "autotune.commands",
    "autotune",
]
LEVELS = {name: level for level, line in enumerate(ORDER) for name in line.split()}
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("trainer", "profiles", "autotune")
    for path in (ROOT / package).rglob("*.py")
}
TREES = {module: ast.parse(path.read_text()) for module, path in PATHS.items()}
FOLDERS = {module: path.parent for module, path in PATHS.items()}


def imports(tree):
    """Of our own modules, those inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in TREES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in names if node.module in TREES)


GRAPH = {module: set(imports(tree)) for module, tree in TREES.items()}


def level(module):
    return LEVELS[module] if module in LEVELS else level(module.rpartition(".")[0])


def test_imports_go_one_way():
    assert GRAPH["trainer.api"] > {"trainer.engine.engine"}
    assert [(module, used) for module in GRAPH for used in GRAPH[module] if level(used) > level(module)] == []


def test_there_is_no_import_cycle():
    TopologicalSorter(GRAPH).prepare()


def test_each_part_has_its_place():
    parts = {".".join(module.split(".")[:2]) for module in TREES if not module.startswith("profiles")}
    assert parts - LEVELS.keys() == {"autotune.cli", "autotune.__main__"}


def test_a_command_does_not_import_another():
    def command(module):
        return module.split(".")[2] if module.startswith("autotune.commands.") else None

    pairs = {(command(module), command(used)) for module in GRAPH for used in GRAPH[module]}
    assert {(a, b) for a, b in pairs if a and b not in (None, a, "options", "early")} == set()


def test_no_folder_has_over_16_files():
    folders = ("trainer", "profiles", "autotune", "tests", "benchmarks", "docs")
    files = [path for name in folders for path in (ROOT / name).rglob("*") if path.is_file()]
    counts = Counter(str(path.parent.relative_to(ROOT)) for path in files if "__pycache__" not in path.parts)
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined(tree):
    """Yields every name that a module defines, its classes' methods and attributes included."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def reached(tree):
    """Yields every name that a module imports, or looks up on an object by a dot or by a string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (part for alias in node.names for part in alias.name.split("."))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr", "delattr"):
            yield from (each.value for each in node.args[1:2] if isinstance(each, ast.Constant))


def test_nothing_reaches_into_the_private_names_of_another_package():
    """A private name is used only in the folder that defines it. Those of libraries are used in trainer/private/."""
    own = defaultdict(set)
    for module, tree in TREES.items():
        own[FOLDERS[module]].update(defined(tree))
    named_tuples = {"_replace", "_asdict", "_fields", "_make"}  # Python documents these, and os._exit.
    foreign = {
        module: sorted(set(filter(is_private, reached(tree))) - own[FOLDERS[module]] - named_tuples - {"_exit"})
        for module, tree in TREES.items()
        if not module.startswith("trainer.private")
    }
    assert {module: names for module, names in foreign.items() if names} == {}


def test_no_two_classes_share_a_name():
    names = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_each_fault_of_the_mutation_benchmark_still_has_its_place():
    planted = [mutation for mutations in MUTATIONS.values() for mutation in mutations]
    assert [m.fault for m in planted if (ROOT / m.file).read_text().count(m.right) != 1] == []
    assert [m.fault for m in planted if m.keyword not in (ROOT / "tests" / m.tests).read_text()] == []


def test_the_bounds_of_the_dependencies_are_those_that_ci_tests():
    """CI has one torch for the CPU and one for the null GPU, and the newest release in every other range."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert all({bound.operator for bound in own} == {">=", "<"} for own in ranges.values())
    pins = (ROOT / ".ci/run").read_text() + str(project["optional-dependencies"]["null-gpu"])
    tested = {"torch": re.findall(r"torch==([\d.]+)", pins)}
    tested |= {name: [version(name)] for name in ("accelerate", "peft", "transformers")}
    for name, releases in tested.items():
        (major, _), minors = Version(releases[0]).release[:2], {Version(each).minor for each in releases}
        assert {minor for minor in range(100) if f"{major}.{minor}" in ranges[name]} == minors, name
