"""Imports point one way, between folders and between modules."""

import ast
import graphlib
import importlib.util
import subprocess
import sys

from .helpers import ROOT, child_environment

# Each may import those after it.
ORDER = """__main__ test tools launch_server server transcripts client chat generation
    tokenizer engine speculation runner scheduler cache sampling tracing models weights attention
    layers distributed config logs errors version
    """.split()  # noqa: SIM905


def imports():
    """{module: the project's modules that it imports, anywhere in its file}"""
    paths = {
        ".".join(path.relative_to(ROOT / folder).with_suffix("").parts): path
        for folder in ("", "kernels", "patches")
        for path in (ROOT / folder).glob("deepseek_det*/**/*.py")
    }
    found = {}
    for module, path in paths.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
                names |= {base, *(f"{base}.{alias.name}" for alias in node.names)}
        found[module] = names & paths.keys()
    return found


def height(module):
    package, folder, *_ = module.split(".")
    if package == "deepseek_det":
        return 0 if folder == "__init__" else -ORDER.index(folder)
    return 1 if package == "deepseek_det_patches" else -len(ORDER)


def test_no_module_imports_a_folder_above_it_and_none_is_in_a_cycle():
    graph = imports()
    upward = [(user, used) for user in graph for used in graph[user] if height(used) > height(user)]
    assert sum(map(len, graph.values())) > 300 and not upward
    graphlib.TopologicalSorter(graph).prepare()


def test_the_trainer_patch_needs_neither_the_engine_nor_the_front_end():
    code = "import sys; from deepseek_det_patches import *; print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", code], env=child_environment(), text=True
    )
    folders = {name.split(".")[1] for name in loaded.split() if name.startswith("deepseek_det.")}
    assert "layers" in folders
    assert not folders & {"engine", "client", "chat", "server", "runner", "scheduler"}
