import os
import sys

# `-m` puts the working folder first on the path, where a `serving.py` of the user's would be run as ours.
if not sys.flags.safe_path and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):  # noqa: PTH120
    del sys.path[0]

from warmline.cli import main

main()
