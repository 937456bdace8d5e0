"""Lists what the product offers, one entry to a line.

At a release, `python -m tests.released.surface` pins the entries that the user docs show.
"""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import re
import runpy
import sys
import tempfile
import tomllib
from pathlib import Path
from unittest import mock

from deepseek_det import Engine
from deepseek_det.config.server_args import ServerArgs, option
from deepseek_det.models.synthetic import CONFIGS, write_checkpoint

from ..helpers import ROOT, running_server
from ..server.calls import DETERMINISTIC, Api

RECORDED = Path(__file__).with_name("surface.txt")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PACKAGES = ("deepseek_det", "deepseek_det_patches")
SHOWN_IN_EXAMPLES = {"deepseek_det.models.synthetic": ["CONFIGS", "write_checkpoint"]}
MODULES = ("deepseek_det", "deepseek_det.launch_server", "deepseek_det.test.test_deterministic")

DEVELOPER_PAGES = ("development.md", "performance.md")
SERVER_FLAGS = set(map(option, ServerArgs.model_fields))

SAMPLING = {"max_new_tokens": 2, "ignore_eos": True}
GENERATE = {
    "text": "ab",
    "sampling_params": SAMPLING,
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": 1,
    "token_ids_logprob": [3],
    "return_routed_experts": True,
}
COMPLETION = {"prompt": "ab", "max_tokens": 2, "ignore_eos": True, "logprobs": 0}
CHAT = {
    "messages": [{"role": "user", "content": "ab"}],
    "max_tokens": 2,
    "ignore_eos": True,
    "logprobs": True,
    "top_logprobs": 1,
}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
# Their keys are tokens or library names, not fields.
FREE_KEYS = ("top_logprobs", "libraries")


def user_docs(root=ROOT):
    """The sections of the pages for users, and the examples."""
    pages = [root / "README.md", *root.glob("docs/**/*.md"), *root.glob("examples/*.py")]
    texts = (page.read_text() for page in pages if page.name not in DEVELOPER_PAGES)
    return [section for text in texts for section in text.split("\n## ")]


def _has_word(text, word):
    return re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text) is not None


def is_shown(entry, sections):
    """Whether one section of the docs has the names that the entry is about."""
    kind, _, rest = entry.partition(" ")
    words = rest.split()
    # The docs show these as a whole: SGLang's routes and metrics, and `with` statements.
    if kind in ("exit", "entry", "route", "metric") or words[0].endswith(("__enter__", "__exit__")):
        return not words[0].endswith("_created")
    if kind in ("command", "flag"):
        flags = [word for word in words if word.startswith("--")]
        names = words[words.index(flags[0]) :] if flags else words[-1:]
        if words[0].endswith(".py"):
            names.append(words[0])
        elif flags and flags[0] in SERVER_FLAGS and words[1] not in ("serve", "check", "demo"):
            return False  # they are pinned once, as flags of `serve`
    elif kind == "python":
        name, _, detail = re.sub(r"\[(.*)]", r"(\1)", words[0]).partition("(")
        parameter = re.search(r"\((?:\d+: )?([\w-]+)", rest.replace("[", "(")) if detail else None
        names = [name.removesuffix(".__init__").rpartition(".")[2]]
        names += [parameter[1]] if parameter else []
    else:
        names = [words[-1].rpartition(".")[2].removeprefix("?")]
    return any(all(_has_word(section, name) for name in names) for section in sections)


def _parameters(name, function):
    yield f"python {name}"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"python {name}(**)"
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"python {name}({parameter.name}{default})"
        else:
            yield f"python {name}({place}: {parameter.name}{default})"


def _members(name, value):
    if inspect.isclass(value) and issubclass(value, Exception):
        yield from (f"python {name} is a {base.__name__}" for base in value.__mro__[1:-2])
    elif inspect.isclass(value):
        members = {key: item for base in value.__mro__[-2::-1] for key, item in vars(base).items()}
        for member, item in members.items():
            if member.startswith("_") and member not in ("__init__", "__enter__", "__exit__"):
                continue
            yield from _members(f"{name}.{member}", item)
    elif callable(value):
        yield from _parameters(name, value)
    elif isinstance(value, dict):
        yield from (f"python {name}[{key}]" for key in value)
    else:
        yield f"python {name}"


def python_names():
    exported = {name: importlib.import_module(name).__all__ for name in PACKAGES}
    for module, names in (exported | SHOWN_IN_EXAMPLES).items():
        for name in names:
            yield from _members(f"{module}.{name}", getattr(importlib.import_module(module), name))
    yield from (f"extra {name}" for name in PROJECT["optional-dependencies"])
    for group, points in PROJECT["entry-points"].items():
        yield from (f"entry point {group} {name}" for name in points)


def console_script():
    module, _, function = PROJECT["scripts"]["deepseek-det"].partition(":")
    return getattr(importlib.import_module(module), function)


def _parser_of(start):
    """The parser whose help `start` prints."""
    printing = mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True)
    with printing as printed, contextlib.suppress(SystemExit):
        start()
    return printed.call_args.args[0]


def _flags(program, parser):
    yield f"command {program}"
    for action in parser._actions:
        for name in action.option_strings or [action.dest.upper()]:
            yield f"flag {program} {name}"
            yield from (f"flag {program} {name} {choice}" for choice in action.choices or ())


def _run_as_main(run, target, *arguments):
    paths = [str(Path(target).parent), *sys.path]
    # pytest's import hook would claim test_deterministic.py, and runpy cannot use that hook.
    finders = [finder for finder in sys.meta_path if "_pytest" not in type(finder).__module__]
    with mock.patch.multiple(sys, argv=[str(target), *arguments], path=paths, meta_path=finders):
        run(str(target), run_name="__main__")


def commands():
    main = console_script()
    parser = _parser_of(lambda: main(["--help"]))
    yield from _flags("deepseek-det", parser)
    for name in parser._subparsers._group_actions[0].choices:
        own = _parser_of(lambda name=name: main([name, "--help"]))
        yield from _flags(f"deepseek-det {name}", own)
    for module in MODULES:
        with mock.patch.dict(sys.modules):  # or runpy warns that the module is already imported
            sys.modules.pop(f"{module}.__main__" if module in PACKAGES else module, None)
            own = _parser_of(lambda module=module: _run_as_main(runpy.run_module, module, "--help"))
        yield from _flags(f"python -m {module}", own)
    mentions = "\n".join([*user_docs(), *recorded()])
    for path in [*ROOT.glob("benchmark/**/*.py"), *ROOT.glob("examples/*.py")]:
        if '"__main__"' in path.read_text() and str(path.relative_to(ROOT)) in mentions:
            own = _parser_of(lambda path=path: _run_as_main(runpy.run_path, path, "--help"))
            yield from _flags(path.relative_to(ROOT), own)


def _schema_fields(schemas, schema, path=""):
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    for choice in [*schema.get("anyOf", []), *schema.get("oneOf", [])]:
        yield from _schema_fields(schemas, choice, path)
    if "items" in schema:
        yield from _schema_fields(schemas, schema["items"], path)
    for name, item in schema.get("properties", {}).items():
        yield path + name
        yield from _schema_fields(schemas, item, f"{path}{name}.")


def _keys(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, path)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield path + name
            if name not in FREE_KEYS or "content" in path:
                yield from _keys(item, f"{path}{name}.")


def routes(api):
    spec = api.ok("/openapi.json")
    for path, methods in spec["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield f"route {route}"
            yield from (
                f"request {route} ?{item['name']}" for item in operation.get("parameters", [])
            )
            content = operation.get("requestBody", {}).get("content", {})
            body = content.get("application/json", {}).get("schema", {})
            for name in _schema_fields(spec["components"]["schemas"], body):
                yield f"request {route} {name}"


def replies(api, folder):
    calls = [
        ("/generate", GENERATE),
        ("/generate", {"text": ["a", "b"], "sampling_params": SAMPLING, "stream": True}),
        ("/generate", {}),
        ("/v1/completions", COMPLETION),
        ("/v1/completions", COMPLETION | STREAM),
        ("/v1/chat/completions", CHAT),
        ("/v1/chat/completions", CHAT | STREAM),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [5]}),
        ("/update_weights_from_disk", {"model_path": str(folder)}),
        ("/update_weights_from_tensor", {}),
        ("/pause_generation", {}),
        ("/continue_generation", {}),
        ("/release_memory_occupation", {}),
        ("/resume_memory_occupation", {}),
        *((path, None) for path in ("/v1/models", "/model_info", "/server_info", "/get_load")),
    ]
    for path, body in calls:
        reply = api.call(path, body)
        streamed = bool(body and body.get("stream"))
        kind = "event" if streamed else f"reply {reply.status}"
        yield from (
            f"{kind} {path} {key}" for key in _keys(reply.events if streamed else reply.json)
        )
    for line in api.call("/metrics").raw.decode().splitlines():
        if line.startswith("# TYPE sglang:"):
            yield f"metric {line.removeprefix('# TYPE ')}"
    with Engine(folder, device="cpu", enable_return_routed_experts=True) as engine:
        options = {key: value for key, value in GENERATE.items() if key != "text"}
        yield from (
            f"reply Engine.generate {key}" for key in _keys(engine.generate("ab", **options))
        )
        yield from (
            f"reply Engine.get_server_info {key}" for key in _keys(engine.get_server_info())
        )


def _status(*argv):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            return console_script()(list(map(str, argv)))
        except SystemExit as stop:
            return stop.code if isinstance(stop.code, int) else 1


def exit_statuses(api, folder, scratch):
    prompts = scratch / "prompts.jsonl"
    transcript = scratch / "prompts.transcript.jsonl"
    altered = scratch / "altered.jsonl"
    prompts.write_text(json.dumps({"text": "ab", "sampling_params": SAMPLING}))
    model = ("--model-path", folder, "--device", "cpu")
    yield f"exit run, done: {_status('run', prompts, *model)}"
    altered.write_text(transcript.read_text().replace('"logprobs":[-', '"logprobs":[-1'))
    quick = ("--n-trials", 2, "--max-new-tokens", 2)
    cases = {
        "run, bad input": ("run", scratch / "absent", *model),
        "verify, verified": ("verify", transcript),
        "verify, altered": ("verify", altered),
        "verify, bad input": ("verify", prompts),
        "verify, another setup": ("verify", transcript, "--dtype", "float32"),
        "check, equal": ("check", api.server.url, *quick),
        "check, not made": ("check", api.server.url, "--n-trials", 1),
        "serve, cannot start": ("serve", folder, "--port", api.server.port),
        "serve, unknown flag": ("serve", folder, "--no-such-flag"),
    }
    yield from (f"exit {name}: {_status(*argv)}" for name, argv in cases.items())
    with mock.patch("asyncio.run", side_effect=lambda work: _interrupt(work)):
        yield f"exit run, interrupted: {_status('run', prompts, *model)}"


def _interrupt(work):
    work.close()
    raise KeyboardInterrupt


def surface():
    entries = {*python_names(), *commands()}
    flags = (DETERMINISTIC, "--enable-metrics", "--enable-return-routed-experts")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folder = write_checkpoint(scratch / "model", CONFIGS["v3"] | {"num_hidden_layers": 2})
        with running_server(folder, *flags) as server:
            api = Api(server)
            entries.update(routes(api), replies(api, folder), exit_statuses(api, folder, scratch))
    return entries


def recorded():
    return set(RECORDED.read_text().splitlines())


if __name__ == "__main__":
    docs = user_docs()
    entries = recorded() | {entry for entry in surface() if is_shown(entry, docs)}
    RECORDED.write_text("".join(f"{entry}\n" for entry in sorted(entries)))
