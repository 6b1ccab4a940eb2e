from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from gateway.protocol.sse import EventParser, encode_event

STREAM = 'data: {"a":"你好🙂"}\n\n: keep-alive\n\n'.encode()
STREAM += b"event: x\r\ndata:one\r\ndata: two\r\n\r\ndata: [DONE]\n\ndata: cut"
EVENTS = ['{"a":"你好🙂"}'.encode(), b"one\ntwo", b"[DONE]"]


@given(st.sets(st.integers(0, len(STREAM))))
def test_events_do_not_depend_on_where_chunks_end(cuts):
    parser, ends = EventParser(), [0, *sorted(cuts), len(STREAM)]
    chunks = [STREAM[start:end] for start, end in pairwise(ends)]
    assert [event for chunk in chunks for event in parser.feed(chunk)] == EVENTS


def test_an_encoded_event_reads_back():
    assert EventParser().feed(b"".join(map(encode_event, EVENTS))) == EVENTS
