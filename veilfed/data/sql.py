"""Read the rows of an operator's own query as a table. No run ever adds to the query."""

from typing import Any

from veilfed.data import limits
from veilfed.data.table import FileLayout, Table, locate
from veilfed.data.typed_files import from_objects, typed_table
from veilfed.errors import VeilfedError

_ROWS_A_FETCH = 10_000


def read_query(url: str, query: str, layout: FileLayout) -> Table:
    """Each cell keeps its own type. The transaction is rolled back."""
    import sqlalchemy as sql

    try:
        address = sql.make_url(url)
    except (sql.exc.ArgumentError, ValueError):
        # The text may hold a password, so it is not repeated.
        raise VeilfedError(
            "Write the database's URL as SQLAlchemy does, such as "
            "postgresql+psycopg://USER:PASSWORD@HOST/NAME."
        ) from None
    place, rows = f"The query on {address.set(query={}).render_as_string()}", list[Any]()
    try:
        with sql.create_engine(address, poolclass=sql.NullPool).connect() as connection:
            # Or the driver would read a % in the query as a place for a parameter.
            result = connection.execution_options(no_parameters=True).exec_driver_sql(query)
            names = list(result.keys())
            for part in result.partitions(_ROWS_A_FETCH):
                rows += part
                limits.check_limit(len(rows), limits.MAX_ROWS, "rows", place)
                limits.check_limit(len(rows) * len(names), limits.MAX_CELLS, "cells", place)
    except ImportError as error:
        raise VeilfedError(
            f"This database needs the driver {error.name!r}. Install it, such as with "
            "pip install 'veilfed[postgres]' for postgresql+psycopg."
        ) from None
    except sql.exc.SQLAlchemyError as error:
        cause = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
        raise VeilfedError(f"{place} failed: {cause[:300]}") from None
    columns = {
        name: from_objects([row[at] for row in rows], name, layout, place)
        for name, at in locate(names, layout, place).items()
    }
    return typed_table(columns, names, len(rows), place)
