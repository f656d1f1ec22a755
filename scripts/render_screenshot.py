"""Render docs/show-drafts.svg from a run of the default models. Run nothing else meanwhile."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

ARGUMENTS = ["generate", "--show-drafts", "Why is the sky blue? Answer in three sentences."]

completed = subprocess.run(
    [Path(sys.executable).with_name("specd"), *ARGUMENTS], stdin=subprocess.DEVNULL, capture_output=True, check=True
)
console = Console(record=True, width=110)
console.print(Text(f"$ specd {shlex.join(ARGUMENTS)}", "bold"))
console.print(Text.from_ansi(completed.stdout.decode().rstrip()))
console.print(Text(completed.stderr.decode().splitlines()[-1], "dim"))
svg = console.export_svg(title="specd", theme=MONOKAI)
svg = re.sub(r"@font-face {[^}]*}\s*", "", svg)  # remote fonts
(Path(__file__).parents[1] / "docs/show-drafts.svg").write_text(svg)
