import pytest

from tests.support.browser import CHROMIUM, Console, chromium


# Playwright keeps an event loop running in this thread, which must end before other tests start theirs.
@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("the console's browser tests need Chromium on the PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture
def call_node(browser, running):
    """Make a console whose every request must stay with its gateway, and which must log no error.

    The browser logs each failed request, so a test that makes some fail names them in `failing`.
    """
    visits = []

    def call_node(gateway, key=None, failing=(), **options):
        visits.append((console := running(Console(browser, gateway.url, key, **options)), gateway, failing))
        return console

    yield call_node
    for console, gateway, failing in visits:
        # Chromium draws the icon of a date field from a `data:` address of its own.
        assert [url for url in console.requests if not url.startswith((f"{gateway.url}/", "data:"))] == []
        assert [error for error in console.errors if not any(word in error for word in failing)] == []
