"""The gateway's log, as pytest's `caplog` holds it."""

from tests.fakes.background import wait_until


def logged_calls(caplog, count=1):
    """The fields of each call's line, once there are that many. A line follows its response."""

    def calls():
        return [record.fields for record in caplog.records if record.name == "gateway.calls"]

    wait_until(lambda: len(calls()) >= count)
    return calls()
