"""The tables as they are today. A change here needs a migration."""

from sqlalchemy import Column, Float, Integer, LargeBinary, MetaData, Table

metadata = MetaData()

forced_cuts = Table(
    "forced_cuts",
    metadata,
    # Hashes of the history up to the cut, and of the head and policy that it was cut under.
    Column("history", LargeBinary, primary_key=True),
    Column("terms", LargeBinary, primary_key=True),
    Column("depth", Integer, primary_key=True),
    Column("created_s", Float, nullable=False, index=True),
)
