"""A program that follows a release's user docs keeps working.

An entry leaves surface.txt only with an upgrade step in CHANGELOG.md.
"""

from .surface import is_shown, recorded, surface


def test_all_that_the_released_docs_showed_is_still_offered():
    assert not sorted(recorded() - surface())


def test_only_what_the_docs_show_is_pinned():
    docs = ["`--dtype half` and `--port`", "Run `benchmark/a.py --size 3`. Replies have `text`."]
    expected = {
        "flag deepseek-det serve --dtype half": True,
        "flag deepseek-det serve --dtype float": False,
        "flag deepseek-det run --dtype": False,
        "flag benchmark/a.py --size": True,
        "flag benchmark/a.py --port": False,
        "reply 200 /generate text": True,
        "reply 200 /generate meta_info.id": False,
    }
    assert {entry: is_shown(entry, docs) for entry in expected} == expected
