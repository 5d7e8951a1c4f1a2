"""Published measurements, which are not part of the project. See docs/prediction.md."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("PUBLIC_DATA", Path(__file__).parents[2] / "shared/data"))
needs_public_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs the published measurements in PUBLIC_DATA")
