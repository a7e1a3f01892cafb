"""An MkDocs hook: the README as the first page, and a reference of `itw.__all__` by package."""

import re
from collections import defaultdict
from pathlib import Path

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

import itw

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("trainers", "config", "callbacks", "strategies", "sample", "loggers", "other", "errors")


def on_config(config):
    (reference,) = (e["Reference"] for e in config.nav if isinstance(e, dict) and "Reference" in e)
    reference.append({"Python API": [f"reference/{page}.md" for page in PAGES]})


def on_files(files, config):
    names = defaultdict(list)
    for name in itw.__all__:
        package = f"{itw._HOMES[name]}.{name}".split(".")[1]
        names[package if package in PAGES else "other"].append(name)
    texts = {"index.md": (ROOT / "README.md").read_text()}
    for page in PAGES:
        entries = "".join(f"\n::: itw.{name}\n" for name in names[page])
        texts[f"reference/{page}.md"] = f"# {page.capitalize()}\n{entries}"
    for path, text in texts.items():
        files.append(File.generated(config, path, content=text))


def on_page_markdown(markdown, page, **_):
    """The pages link as in a clone. A link to a source file becomes its path."""
    folder = ROOT if page.is_homepage else ROOT / "docs"

    def for_the_site(link):
        text, path, anchor = link.groups()
        target = (folder / path).resolve()
        if not target.exists():
            raise PluginError(f"{page.file.src_uri} links to {path}, which does not exist.")
        if target == ROOT / "README.md":
            return f"[{text}](index.md{anchor})"
        if target.is_relative_to(ROOT / "docs"):
            return f"[{text}]({target.relative_to(ROOT / 'docs')}{anchor})"
        shown = target.relative_to(ROOT)
        return f"`{shown}`" if text.strip("`/") == str(shown) else f"{text} (`{shown}`)"

    return re.sub(r"\[([^\[\]]+)\]\((?!https?:)([\w./-]+)(#[\w-]+|)\)", for_the_site, markdown)
