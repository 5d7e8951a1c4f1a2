import os
import sys

# `python -m` puts the current folder first on the path, where a trainer.py of the user's would hide ours.
own_folder = sys.path[:1] == [os.getcwd()] != [os.path.dirname(os.path.dirname(os.path.abspath(__file__)))]
moved = [sys.path.pop(0)] if own_folder else []

import profiles  # noqa: E402, F401
from autotune.cli import main  # noqa: E402

sys.path += moved
main()
