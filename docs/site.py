"""MkDocs hooks that bring the README and the reports, which lie outside this folder, into the site."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files: Any, config: Any) -> None:
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for path in (ROOT / "LICENSE", *ROOT.glob("reports/**/*")):
        if path.name == "LICENSE" or path.suffix in (".md", ".png"):
            files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../reports/", "](reports/").replace("](docs/", "](")
