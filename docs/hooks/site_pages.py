"""MkDocs hooks that add the generated reference, and the files outside docs/, to the site.

Links in the Markdown sources are relative to the repository, so that they also work without the site. The hooks
rewrite them to site paths, and MkDocs then validates them.
"""

import posixpath
import re
from pathlib import Path

import command_line_reference
import configuration_reference
import error_reference
import python_reference
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

REPOSITORY_ROOT = Path(__file__).parents[2]
SITE_PATHS = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
    "deploy/alerts.yml": "deploy/alerts.yml",
    "deploy/kubernetes.yaml": "deploy/kubernetes.yaml",
}
"""The site path of each included file that is outside docs/, by its repository path."""

REFERENCE_RENDERERS = {
    "reference/python.md": python_reference.render_page,
    "reference/command-line.md": command_line_reference.render_page,
    "reference/configuration.md": configuration_reference.render_page,
    "reference/error-codes.md": error_reference.render_page,
}
_RELATIVE_LINK_PATH = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the files of `SITE_PATHS` and the reference pages to `files`."""
    for repository_path, site_path in SITE_PATHS.items():
        files.append(File.generated(config, site_path, abs_src_path=str(REPOSITORY_ROOT / repository_path)))
    for site_path, render_page in REFERENCE_RENDERERS.items():
        files.append(File.generated(config, site_path, content=render_page()))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Return `markdown` with its relative links changed from repository paths to site paths."""
    if page.file.src_uri in REFERENCE_RENDERERS:
        return markdown
    source_directory = "" if page.file.src_uri in SITE_PATHS.values() else "docs"

    def convert_link(match: re.Match[str]) -> str:
        repository_path = posixpath.normpath(posixpath.join(source_directory, match[0]))
        return SITE_PATHS.get(repository_path, repository_path.removeprefix("docs/"))

    return _RELATIVE_LINK_PATH.sub(convert_link, markdown)
