"""Every table but the ledger's. `migrate.py` says how one may change.

Rows are deleted with their tenant if the table has a `tenant` column, and once expired if it has an
`expires_s` column, which should have an index. Both need a primary key.
"""

from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()

FORCED_CUTS_KEEP_S = 7 * 24 * 3600
forced_cuts = Table(
    "forced_cuts",
    metadata,
    # Hashes of the history up to the cut, and of the head and policy that it was cut under.
    Column("history", LargeBinary, primary_key=True),
    Column("terms", LargeBinary, primary_key=True),
    Column("depth", Integer, primary_key=True),
    Column("created_s", Double, nullable=False, index=True),
    # Empty if an older gateway stored it.
    Column("tenant", Text, nullable=False, server_default=""),
)
api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", LargeBinary, nullable=False),
    # Not `tenant`: forgetting a tenant empties the tables that have that column.
    Column("owner", Text, nullable=False),
    Column("admin", Boolean, nullable=False),
    Column("created_s", Double, nullable=False),
    Column("revoked_s", Double),
    Column("label", Text),
    # Not `expires_s`, by which retention would delete the row.
    Column("valid_until_s", Double),
)
generated = Table(
    "generated",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", LargeBinary, nullable=False),
)
salts = Table(
    "salts",
    metadata,
    # Of the tenant's name.
    Column("digest", LargeBinary, primary_key=True),
    Column("nonce", LargeBinary, nullable=False),
)
replicas = Table(
    "replicas",
    metadata,
    Column("url", Text, primary_key=True),
    Column("state", Text, nullable=False),
    # If not, the row holds only while the settings name the replica.
    Column("added", Boolean, nullable=False),
)
contexts = Table(
    "contexts",
    metadata,
    Column("model", Text, primary_key=True),
    Column("tokens", BigInteger, nullable=False),
    Column("longest_tokens", BigInteger, nullable=False),
    Column("replicas", BigInteger, nullable=False),
    Column("seen_s", Double, nullable=False),
)
visits = Table(
    "visits",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    # Keyed hashes: of the history that it was sent, of that with its reply, and of the response's id.
    Column("request", LargeBinary, nullable=False, index=True),
    Column("answered", LargeBinary, index=True),
    Column("response", LargeBinary, index=True),
    Column("open", Boolean, nullable=False),
    Column("visit", LargeBinary, nullable=False),
    Column("trace", LargeBinary, nullable=False),
    Column("expires_s", Double, nullable=False, index=True),
)
facts = Table(
    "facts",
    metadata,
    # A keyed hash of the tenant and of all that the value depends on.
    Column("key", LargeBinary, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("value", LargeBinary, nullable=False),
    Column("expires_s", Double, nullable=False, index=True),
)
responses = Table(
    "responses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    # The hash of the first item. Only responses that have it in common share parts.
    Column("root", LargeBinary, nullable=False),
    Column("head", LargeBinary, nullable=False, index=True),
    Column("input", LargeBinary, nullable=False, index=True),
    Column("body", LargeBinary, nullable=False),
    Column("expires_s", Double, nullable=False, index=True),
)
parts = Table(
    "response_parts",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("parent", LargeBinary, index=True),
    Column("content", LargeBinary, nullable=False),
    Column("expires_s", Double, nullable=False, index=True),
)
stored_text = Table(
    "stored_text",
    metadata,
    # Not `tenant`, by which `forget` would delete the row. It goes when its size reaches 0.
    Column("owner", Text, primary_key=True),
    # The table that is counted.
    Column("kind", Text, primary_key=True),
    Column("size_bytes", BigInteger, nullable=False),
)
spending = Table(
    "spending",
    metadata,
    # From the epoch, in UTC.
    Column("day", Integer, primary_key=True),
    # Of the tenant's name. A forgotten tenant leaves no name behind, and gets no new budget.
    Column("digest", LargeBinary, primary_key=True),
    # One run of one gateway, which alone writes the row.
    Column("run", Text, primary_key=True),
    Column("tokens", BigInteger, nullable=False),
    Column("gpu_s", Double, nullable=False),
    Column("expires_s", Double, nullable=False, index=True),
)
retention_clock = Table(
    "retention_clock",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("reached_s", Double, nullable=False),
    # The system's time when it was last moved.
    Column("seen_s", Double, nullable=False),
)
