import pytest

from gateway.ledger.write import ledger as module
from tests.support.ledger import new_ledger, run


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(module, "LOAD_INTERVAL_S", 0.05)


@pytest.fixture
def ledger(running, tmp_path, database_url):
    return running(run(new_ledger(tmp_path, database_url, transcripts=True)))
