"""`python -m veilfed`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts the working folder first, where a user's own dp.py would hide our package.
    if sys.path and Path(sys.path[0]) == Path.cwd() != Path(__file__).parents[1]:
        del sys.path[0]
    from veilfed.cli import main

    main()
