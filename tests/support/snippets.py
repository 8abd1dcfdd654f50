"""Run the code of a page of the manual, as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

TUTORIAL = Path(__file__).resolve().parents[2] / "docs/tutorial.md"


def _blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL)


def run_page(page):
    """Run the `sh` and `python` blocks in order, in the current folder, as one program.

    `console` blocks are left out, since they need more than the toy data.
    """
    blocks = _blocks(page)
    if "is the store of the [tutorial]" in page.read_text():
        blocks.insert(0, _blocks(TUTORIAL)[0])
    lines = ["import subprocess"]
    for language, code in blocks:
        command = f"subprocess.run(['bash', '-ec', {code!r}], check=True)"
        lines.append(command if language == "sh" else code)
    Path("snippets.py").write_text("\n".join(lines))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([sys.executable, "snippets.py"], env=os.environ | {"PATH": path}, check=True)
