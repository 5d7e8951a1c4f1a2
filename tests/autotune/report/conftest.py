import os
from shutil import which

import pytest

from tests.autotune.pages import chromium


@pytest.fixture(scope="package")
def browser():
    if not which("chromium") and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    with chromium() as started:
        yield started.new_context()  # A page opens faster in a context that is there already.
