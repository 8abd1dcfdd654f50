"""MkDocs hooks. The pages link to files as a checkout has them, so the site gets those too."""

import importlib
import re
from pathlib import Path

import click
from mkdocs.structure.files import File

from chunkify.cli.main import main

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    pages = {
        "index.md": (ROOT / "README.md").read_text("utf-8"),
        "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text("utf-8"),
        "CONTRIBUTING.md": (ROOT / "CONTRIBUTING.md").read_text("utf-8"),
        "LICENSE.md": f"# Licence\n\n{(ROOT / 'LICENSE').read_text('utf-8')}",
    }
    for path in (*ROOT.glob("examples/*.py"), *ROOT.glob("configs/*.toml")):
        name = path.relative_to(ROOT).as_posix()
        pages[f"{name}.md"] = f"# {name}\n\n```{path.suffix[1:]}\n{path.read_text('utf-8')}```"
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown, **_):
    markdown = markdown.replace("](docs/", "](").replace("](LICENSE)", "](LICENSE.md)")
    markdown = markdown.replace("](../CONTRIBUTING.md", "](CONTRIBUTING.md")
    markdown = re.sub(r"\]\((?:\.\./)?((?:examples|configs)/[\w.]+)\)", r"](\1.md)", markdown)
    markdown = markdown.replace("<!-- commands -->", "\n\n".join(_commands()))
    return re.sub(r"<!-- names of (\S+) -->", lambda found: _names_of(found[1]), markdown)


def _names_of(module):
    names = importlib.import_module(module).__all__
    return "\n\n".join(f"::: {module}.{name}" for name in names if name != "augment")


def _commands():
    program = click.Context(main, info_name="chunkify", terminal_width=100)
    for name, command in main.commands.items():
        yield f"## {name}\n\n```text\n{click.Context(command, program, name).get_help()}\n```"
