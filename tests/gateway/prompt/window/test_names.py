import json

import pytest

from gateway.prompt.window.names import first_that_fit, names_in


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Plain words, and/or well-known ones, are no names. Nor are 12.50 or 2024.", []),
        ('{"user_id": "mia_li_3668", "code":"QXKPTZ"}', ["user_id=mia_li_3668", "code=QXKPTZ"]),
        ('{"n": 77001, "first_name": "Mia", "tags": ["red_1"]}', ["n=77001", "first_name", "red_1"]),
        ("see /srv/app/main.go:12, setup.py and docs/api/v", ["/srv/app/main.go", "setup.py", "docs/api/v"]),
        ("self.open_files.close(); items.sort(); self.name", ["open_files"]),
        ("new HttpClient() and parseUrl", ["HttpClient", "parseUrl"]),
        ("mail ann@example.com or https://example.com/a", ["ann@example.com", "https://example.com/a"]),
        ("10.0.3.17 runs 1.28.3 since 2026-05-14", ["10.0.3.17", "1.28.3", "2026-05-14"]),
        ("550e8400-e29b-41d4-a716-446655440000", ["550e8400-e29b-41d4-a716-446655440000"]),
        (r'"first_line\nsecond_line"', ["first_line", "second_line"]),
        ("订单号是AB12345请查收", ["AB12345"]),
        ("файл отчёт_2026 готов", ["отчёт_2026"]),
        (json.dumps({"who": "José 🙂", "path": "docs/résumé.txt"}), ["path=docs/résumé.txt"]),
        (r'"src\/app.py"', ["src/app.py"]),
        ("打开 数据/报告_2024.txt 吧", ["数据/报告_2024.txt"]),
        ("once_only twice_seen twice_seen", ["twice_seen", "once_only"]),
        ("A1b2" * 50, []),
    ],
)
def test_names(text, names):
    assert names_in(text) == names


def test_a_budget_keeps_the_first_names():
    assert first_that_fit(["aa", "bb", "cc", "d"], 8, len) == ["aa", "bb"]
