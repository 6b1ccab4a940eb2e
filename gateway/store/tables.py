"""The tables as they are today. A change to any needs a migration.

Other modules add theirs to `metadata`. Rows are deleted with their tenant if the table has a `tenant` column,
and once expired if it has an `expires_s` column, which should have an index. Both need a primary key.
"""

import importlib
import pkgutil

from sqlalchemy import Column, Float, Integer, LargeBinary, MetaData, Table, Text

import gateway

metadata = MetaData()

FORCED_CUTS_KEEP_S = 7 * 24 * 3600
forced_cuts = Table(
    "forced_cuts",
    metadata,
    # Hashes of the history up to the cut, and of the head and policy that it was cut under.
    Column("history", LargeBinary, primary_key=True),
    Column("terms", LargeBinary, primary_key=True),
    Column("depth", Integer, primary_key=True),
    Column("created_s", Float, nullable=False, index=True),
    # Empty if an older gateway stored it.
    Column("tenant", Text, nullable=False, server_default=""),
)


def whole_metadata() -> MetaData:
    """`metadata` with every module's tables, for a process that has not imported them all."""
    for module in pkgutil.walk_packages(gateway.__path__, "gateway."):
        importlib.import_module(module.name)
    return metadata
