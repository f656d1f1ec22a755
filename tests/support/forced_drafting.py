"""Environment variables under which real worker processes draft in every decode step, whatever the machine's load.

They put forced_drafting_site/sitecustomize.py on the workers' path.
"""

import os
from pathlib import Path

_SITE_DIRECTORY = Path(__file__).with_name("forced_drafting_site")


def create_forced_drafting_env(*python_paths, await_grammar=False):
    """Return the variables, with `python_paths` added to PYTHONPATH. A sitecustomize module in those still runs.

    With `await_grammar`, the draft process finishes compiling a sequence's grammar before its first draft.
    """
    paths = [_SITE_DIRECTORY, *python_paths, os.environ.get("PYTHONPATH")]
    env = {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
    if await_grammar:
        env["FORCED_DRAFTING_AWAIT_GRAMMAR"] = "1"
    return env


FORCED_DRAFTING_ENV = create_forced_drafting_env()
