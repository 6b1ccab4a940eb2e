import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.conversation.arguments import argument_order, with_argument_order
from gateway.prompt.tools import read_tools, tools_in_order
from gateway.protocol.message import parse_message
from tests.support.shaping import raw
from tests.support.talk import TOOLS, calling, shuffled, shuffled_tools

_keys = st.sampled_from(["a", "b", "é", "名", "", "required", "properties"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _keys,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_keys, inner, max_size=4),
)
objects = st.dictionaries(_keys, values, max_size=4)


def spelled(data):
    return json.dumps(json.loads(bytes(data)))


@given(st.lists(objects, min_size=1, max_size=4), st.integers())
def test_shuffled_tools_are_put_back_exactly(schemas, seed):
    tools = [{"function": {"name": "same", "parameters": schema}} for schema in schemas]
    mixed = raw(shuffled_tools(tools, random.Random(seed)))
    (first, first_counted), (later, later_counted) = read_tools(raw(tools)), read_tools(mixed)
    assert (first.digest, first_counted) == (later.digest, later_counted)
    assert spelled(tools_in_order(mixed, first.order)) == spelled(raw(tools))


@given(objects, st.integers())
def test_shuffled_arguments_are_put_back_exactly(arguments, seed):
    order = argument_order(parse_message(raw(calling(**arguments))).calls)
    mixed = raw(calling(**shuffled(arguments, random.Random(seed))))
    [call] = parse_message(with_argument_order(mixed, order)).calls
    assert spelled(call.function.arguments.encode()) == json.dumps(arguments)


@pytest.mark.parametrize("field", ["enum", "examples", "default"])
def test_the_order_of_any_other_list_is_meaning(field):
    one, other = ([{"function": {"name": "f", "parameters": {field: items}}}] for items in ([1, 2], [2, 1]))
    assert read_tools(raw(one))[0].digest != read_tools(raw(other))[0].digest


def test_numbers_keep_their_spelling():
    tools = bytes(raw(TOOLS)).replace(
        b'"type":"object"', b'"maximum":1.50,"limit":1e400,"id":12345678901234567890123'
    )
    assert bytes(tools_in_order(tools, read_tools(tools)[0].order)) == tools
