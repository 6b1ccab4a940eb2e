"""The docs against each other, and against the code."""

import re
import shlex

import pytest
import typer.main
from markdown_it import MarkdownIt

from gateway.store.tables import metadata
from tests.docs import settings_table
from tests.docs.settings_table import ROOT
from warmline.cli import app

README, ARCHITECTURE = ROOT / "README.md", ROOT / "docs/architecture.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    for block in MarkdownIt().enable("table").parse(page.read_text()):
        yield from (block, *(block.children or ()))


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    for token in tokens(page):
        target = token.attrs.get("href") or token.attrs.get("src")
        if target and "://" not in target:
            file, _, anchor = target.partition("#")
            yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    """As GitHub makes them."""
    every = list(tokens(page))
    headings = (every[at + 1].content for at, token in enumerate(every) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def code(page):
    pieces = (token.content for token in tokens(page) if token.type in ("code_inline", "fence"))
    return [line for piece in pieces for line in piece.splitlines()]


@each_page
def test_every_link_and_anchor_leads_somewhere(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@each_page
def test_every_file_and_module_that_a_page_names_exists(page):
    text = "\n".join(code(page))
    paths = re.findall(r"(?<![\w/:.-])(?:gateway|serving|bench|tests|k8s|docs|\.ci)/[\w./-]*", text)
    paths += [f"{module.replace('.', '/')}.py" for module in re.findall(r"python -m (tests[\w.]+)", text)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page
def test_every_command_takes_the_flags_that_a_page_gives_it(page):
    root, unknown = typer.main.get_command(app), []
    for line in code(page):
        for rest in re.findall(r"(?:^|(?<=\$\()|(?<=run )|(?<=[cg]pu )|(?<=-- ))warmline ([^#|)]*)", line):
            words, command = shlex.split(rest.rstrip("\\")), root
            while words and words[0] in getattr(command, "commands", ()):
                command = command.commands[words.pop(0)]
            # These hand what they do not know to the engine, or to `bench run`.
            if command.context_settings.get("ignore_unknown_options") or command.name == "bench":
                continue
            known = {"--help", *(name for each in command.params for name in each.opts)}
            named = words if hasattr(command, "commands") else [word for word in words if word[:2] == "--"]
            unknown += [f"{word} in {line}" for word in named if word not in known]
    assert unknown == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {file for file, _ in links(README)} == set()


def test_the_architecture_page_names_every_package_and_table():
    named = code(ARCHITECTURE)
    packages = {f"{file.parent.relative_to(ROOT)}/" for file in ROOT.glob("[!.t]*/*/__init__.py")}
    tables = {name for name in metadata.tables if not name.startswith("ledger_")}
    assert (packages | tables) - set(named) == set()


def test_what_is_made_from_the_settings_is_current():
    for path, text in settings_table.files().items():
        assert path.read_text() == text, "run: uv run python -m tests.docs.settings_table"
