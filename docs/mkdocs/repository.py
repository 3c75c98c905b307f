"""This MkDocs hook lets the site's pages link to files outside docs/, as they do on a code host.

MkDocs knows only the files in docs/, by their paths from there. Here each file is known by its path from the
repository's root, and each Python file that a page links to joins the site. So MkDocs resolves and checks the links as
they are written. README.md becomes the home page, and a Python file becomes a page that shows its code.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[2]
PAGES_AT_THE_ROOT = ("README.md", "CHANGELOG.md")
LINK_TO_PYTHON = re.compile(r"\]\(([^)\s]+\.py)\)")


class SourcePage(File):
    """A Python file, shown as a page that is in neither the nav nor the search index."""

    def __init__(self, path: str, site_dir: str) -> None:
        super().__init__(path, None, site_dir, False, dest_uri=f"{path}.html", inclusion=InclusionLevel.NOT_IN_NAV)
        code = (ROOT / path).read_text("utf-8")
        self.content_string = f"---\nsearch:\n  exclude: true\n---\n# `{path}`\n\n````python\n{code}````\n"

    def is_documentation_page(self) -> bool:
        return True


def linked_sources(pages: list[File]) -> list[str]:
    """Return the Python files that these pages link to. A link that leads nowhere is left for MkDocs to report."""
    paths = set()
    for page in pages:
        for link in LINK_TO_PYTHON.findall(page.content_string):
            path = ((ROOT / page.src_uri).parent / link).resolve()
            if path.is_file() and path.is_relative_to(ROOT):
                paths.add(path.relative_to(ROOT).as_posix())
    return sorted(paths)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Rename the files of docs/ by their paths from the root, keeping their places on the site, and add the others."""

    def from_the_root(path: str, **options: object) -> File:
        return File(path, str(ROOT), config.site_dir, config.use_directory_urls, **options)

    site = Files(map(from_the_root, PAGES_AT_THE_ROOT))
    for file in files:
        if file.src_dir == config.docs_dir:
            file = from_the_root(f"docs/{file.src_uri}", dest_uri=file.dest_uri, inclusion=file.inclusion)
        site.append(file)
    for path in linked_sources(site.documentation_pages()):
        site.append(SourcePage(path, config.site_dir))
    return site
