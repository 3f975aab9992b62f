"""The manual's links lead to files and headings that exist."""

import re

from tests.support.shared import ROOT


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_no_link_is_dead():
    alive = {}
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
            target = page.parent / path if path else page
            alive[f"{page.name}: {path}#{anchor}"] = target.exists() and (not anchor or anchor in anchors(target))
    assert {link for link, found in alive.items() if not found} == set()
    assert alive
