"""Where features and large records lie on disk, outside a site's home."""

import os
from pathlib import Path

import platformdirs

CACHE_VARIABLE = "VEILFED_CACHE"


def cache_folder() -> Path:
    """Not the folder for temporary files, which is often in memory."""
    folder = Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("veilfed", False))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
