import itertools
import json
import re

import pytest
from msgspec import Raw

from gateway.config.keys import KEYLESS, Caller
from gateway.tenants.isolation import cache_salt, scope_uuids

SECRET, A, B = b"secret", Caller("a"), Caller("b")


def scoped(caller, value='"photo"', key="uuid"):
    message = f'{{"role":"user","content":[{{"type":"image_url","size":1.50,"{key}" : {value}}}]}}'
    [raw] = scope_uuids(SECRET, caller, [Raw(message.encode())])
    assert b'"size":1.50' in bytes(raw)
    return json.loads(bytes(raw))["content"][0]["uuid"]


def test_salts_differ_by_secret_tenant_and_the_clients_own():
    cases = list(itertools.product([SECRET, b"other"], [A, B, Caller("ab")], [None, "", "b", "x/" * 200]))
    salts = {cache_salt(*case) for case in cases}
    assert len(salts) == len(cases)
    assert all(re.fullmatch("[0-9a-f]{32,128}", salt) for salt in salts)
    assert cache_salt(SECRET, Caller("a", admin=True)) == cache_salt(SECRET, A)


def test_a_keyless_caller_keeps_its_values_unless_they_could_be_a_tenants():
    assert [cache_salt(SECRET, KEYLESS, own) for own in (None, "mine")] == [None, "mine"]
    assert scoped(KEYLESS) == "photo"
    assert cache_salt(SECRET, KEYLESS, cache_salt(SECRET, A)) != cache_salt(SECRET, A)
    assert scoped(KEYLESS, f'"{scoped(A)}"') != scoped(A)


def test_a_uuid_is_scoped_however_its_key_is_spelled():
    spellings = itertools.product(*((letter, f"\\u{ord(letter):04x}") for letter in "uuid"))
    assert {scoped(A, key="".join(letters)) for letters in spellings} == {scoped(A, '"\\u0070hoto"')}
    assert len({"photo", scoped(A), scoped(B), scoped(A, '"other"')}) == 4


@pytest.mark.parametrize("value", ["7", '""', '["x"]', "false", "1e999"])
def test_a_uuid_of_any_type_is_scoped(value):
    assert scoped(A, value) != scoped(B, value)


@pytest.mark.parametrize(
    "message",
    [
        rb'{"role": "tool", "content": "{\"uuid\": 1}"}',
        b'{"role": "user", "content": "uuid", "uuid": "mine"}',
        b'{"role": "user", "content": [{"type": "image_url", "uuid": null}]}',
        b'"uuid"',
    ],
)
def test_other_messages_keep_their_bytes(message):
    assert bytes(scope_uuids(SECRET, A, [Raw(message)])[0]) == message
