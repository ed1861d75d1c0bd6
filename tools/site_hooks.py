"""MkDocs hooks that bring the files outside docs/ into the site.

Links are written for the repository, so that they work in the plain files. Here they are
rewritten for the site, whose root is docs/.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
PAGES = {
    "index.md": "README.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
}
LINKED = ("examples/*.py", "benchmarks/results/*", "CITATION.cff")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the repository's top-level pages, and the files that the manual links to."""
    outside = {name: ROOT / source for name, source in PAGES.items()}
    for pattern in LINKED:
        outside |= {path.relative_to(ROOT).as_posix(): path for path in ROOT.glob(pattern)}
    for name, path in outside.items():
        if name in PAGES or path.suffix != ".md":
            files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Return the page with its links made relative to the site."""
    if page.file.src_uri in PAGES:
        markdown = markdown.replace("](docs/", "](")
    else:
        way_out = "../" * len(Path(page.file.src_uri).parts)
        markdown = markdown.replace(f"]({way_out}", f"]({way_out[3:]}")
    return re.sub(r"(\]\([./]*)README\.md", r"\1index.md", markdown)
