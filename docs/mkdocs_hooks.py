"""MkDocs hooks that build the site from pages that are also read in the repository."""

import re

from mkdocs.config.defaults import MkDocsConfig

# tests/test_docs.py checks that these targets exist.
_REPOSITORY_LINK = re.compile(r"\[([^\]]*)\]\(\.\./([^)#]*)[^)]*\)")


def on_config(config: MkDocsConfig) -> None:
    """Generate heading anchors as GitHub does, so that the same links work in both."""
    config.mdx_configs.setdefault("toc", {})["slugify"] = create_anchor


def create_anchor(heading: str, separator: str = "-") -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", separator)


def on_page_markdown(markdown: str, **_context: object) -> str:
    """Replace each link to a file outside `docs/` by its path, because the site has no such file."""
    return _REPOSITORY_LINK.sub(_format_repository_path, markdown)


def _format_repository_path(link: re.Match[str]) -> str:
    text, path = link.groups()
    return f"`{path}`" if text.strip("`") in path else f"{text} (`{path}`)"
