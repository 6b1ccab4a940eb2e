"""`warmline bench charges`."""

import msgspec

from bench.charges import READER, WRITER, Charges, Phase, as_text


def test_both_tenants_are_charged_together_and_alone_and_nothing_is_left_running(sandbox):
    # Enough calls for the fake engine's CPU time to show in whole clock ticks.
    bench = sandbox.warmline("bench", "charges", "--calls", 100, "--answer-tokens", 20, "--json")
    assert bench.wait() == 0, bench.stderr
    found = msgspec.json.decode(bench.stdout, type=Charges)
    phases = [found.together, *found.alone.values()]
    assert [list(phase.gpu_s) for phase in phases] == [[READER, WRITER], [READER], [WRITER]]
    assert all(charged_s > 0 for phase in phases for charged_s in phase.gpu_s.values())
    assert sandbox.processes() == []


def test_the_share_alone_is_the_engines_and_the_share_together_the_ledgers():
    alone = {READER: Phase({READER: 5.0}, engine_s=6.0), WRITER: Phase({WRITER: 5.0}, engine_s=2.0)}
    together = Phase({READER: 4.2, WRITER: 2.8}, engine_s=8.0)
    text = as_text(Charges("a test", 2, True, together, alone))
    [reader] = (line.split() for line in text.splitlines() if line.startswith(READER))
    assert (reader[2], reader[-1]) == ("75.0%", "60.0%")
    assert "through 2 gateways" in text
    assert "a ratio of 0.875" in text
