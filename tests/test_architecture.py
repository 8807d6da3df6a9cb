"""Rules on the package's structure that `lint-imports` does not check."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import voirdire

PACKAGE_DIRECTORY = Path(voirdire.__file__).parent


@pytest.fixture(scope="module")
def syntax_trees():
    """Return each module's syntax tree by qualified name."""
    trees = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
        if "examples" not in parts:
            trees[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_bytes())
    return trees


def iterate_imports(tree, module_names):
    """Yield the modules that `tree` imports: at the top, in functions or for type checking."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in module_names else node.module


def test_no_modules_form_an_import_cycle(syntax_trees):
    graph = {name: set(iterate_imports(tree, syntax_trees)) for name, tree in syntax_trees.items()}
    assert "voirdire.cli.app" in graph["voirdire.cli.quick"]  # imported inside a function
    TopologicalSorter(graph).prepare()  # raises CycleError, which lists the cycle


def test_no_two_classes_share_a_name(syntax_trees):
    modules_by_class = defaultdict(list)
    for module_name, tree in syntax_trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                modules_by_class[node.name].append(module_name)
    assert {name: modules for name, modules in modules_by_class.items() if len(modules) > 1} == {}


def iterate_messages(tree):
    """Yield the text of each string literal in `tree` that is not a docstring."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    fragments = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            fragments.update(node.values)
            yield "".join(
                part.value if isinstance(part, ast.Constant) else "_" for part in node.values
            )
        elif isinstance(node, ast.Constant) and node not in docstrings and node not in fragments:
            yield str(node.value)


def test_only_cli_spells_flags(syntax_trees):
    # A command to copy, or a piece that is appended to one, may have flags. `var(--name)` is CSS.
    allowed = re.compile(r"`\w[^`]*`|^voirdire .*|^ --.*|var\(--")
    messages = [
        (name, message)
        for name, tree in syntax_trees.items()
        if not name.startswith(("voirdire.cli", "voirdire.runner.job"))  # the latter has `Flag`
        for message in iterate_messages(tree)
        if re.search(r"(?<![\w-])--[a-z]{2}", allowed.sub("", message))
    ]
    assert not messages, "\n".join(map(str, messages))
