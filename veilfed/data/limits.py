"""How large a site's data may be."""

from veilfed.errors import VeilfedError

MAX_ROWS = 20_000_000
MAX_CELLS = 500_000_000
MAX_LINE_CHARACTERS = 4_000_000
MAX_TABLE_CHARACTERS = 4_000_000_000
MAX_ARRAY_BYTES = 32 << 30
MAX_STORED_BYTES = 1 << 40  # of arrays that are kept on disk
MAX_RECORD_BYTES = 1 << 30
MAX_VOXELS = 500_000_000
MAX_IMAGE_PIXELS = 80_000_000
# A table's header must lie within this many rows of the top.
MAX_TITLE_ROWS = 50
# Where no header ends the titles, more than these are taken for broken records.
MAX_BARE_TITLES = 5


def check_limit(amount: int, limit: int, what: str, place: object) -> None:
    if amount > limit:
        raise VeilfedError(
            f"{place} is over the limit of {limit:,} {what}. Use a smaller part of the data."
        )
