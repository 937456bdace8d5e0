import re

import pytest

from deepseek_det.config.server_args import ServerArgs, option

from .helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.is_file() and (not anchor or anchor in anchors(target)), (name, anchor)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_launch_command_has_the_deterministic_flag(page):
    text = page.read_text().replace("\\\n", "")
    commands = re.findall(
        r"(?m)^\s*(?:deepseek-det serve|python -m deepseek_det.launch_server) .*", text
    )
    assert [line for line in commands if "--enable-deterministic-inference" not in line] == []


def test_every_flag_is_in_the_reference():
    page = (ROOT / "docs/reference/flags.md").read_text()
    assert [name for name in ServerArgs.model_fields if f"`{option(name)}`" not in page] == []
