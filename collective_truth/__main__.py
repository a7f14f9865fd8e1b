import os
import sys

# `python -m` puts the working folder first on the path, and its files may be a stranger's.
sys.path[:] = [entry for entry in sys.path if entry not in ("", os.getcwd())]

from collective_truth.cli.app import main  # noqa: E402

main()
