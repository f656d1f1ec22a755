"""Installs pip into the running Python, from the package index. A pip wheel can run itself."""

import os
import re
import subprocess
import sys
import tempfile
from urllib.parse import urljoin
from urllib.request import urlopen

with urlopen(os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/") + "/pip/") as page:
    link = urljoin(page.url, re.findall(r'href="([^"]*pip-25\.3-py3-none-any\.whl)', page.read().decode())[0])
with urlopen(link) as download, tempfile.NamedTemporaryFile(suffix=".whl") as wheel:
    wheel.write(download.read())
    wheel.flush()
    sys.exit(subprocess.call([sys.executable, f"{wheel.name}/pip", "install", "--quiet", "--ignore-installed", "pip"]))
