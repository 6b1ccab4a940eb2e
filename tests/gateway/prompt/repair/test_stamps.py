from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from babel import Locale, dates, localedata

from gateway.prompt.repair.stamps import MAX_AT_EACH_END, find_stamps
from gateway.prompt.repair.values import find_values, hidden

STAMPS = [
    "2026-03-02T08:15:40.112Z",
    "2026-03-02T08:15:40,5+01:00[Europe/Berlin]",
    "datetime.datetime(2026, 3, 2, 8, 15)",
    "datetime.datetime(2026, 3, 2, 8, 15, 40, 112, tzinfo=datetime.timezone.utc)",
    "datetime.datetime(2026, 3, 2, 8, 15, 40, tzinfo=datetime.timezone(datetime.timedelta(seconds=3600)))",
    "20260302 08:15:40:112",
    "2026-03-02 08:15",
    "2026-03-02 08:15:40.123456789 +0100 CET",
    "2026-03-02 08:15:40-05",
    "2026-03-02 08:15 (Monday)",
    "2026-03-02 (Monday) 08:15 (America/Argentina/Buenos_Aires)",
    "8:15:40 AM",
    "8:15am",
    "8:15\u202fp.m. Pacific Daylight Time",
    "8.15 pm",
    "08:15 (UTC+5:30)",
    "Monday, March 2, 2026, 08:15:40 AM +01:00",
    "Monday the 2nd of March 2026 at 20:15",
    "8:15 PM EST on Monday, Mar. 2nd, 2026",
    "Mon, 02 Mar 2026 08:15:40 -0800",
    "Mon Mar 02 2026 08:15:40 GMT+0100 (Mitteleuropäische Normalzeit)",
    "Mon Mar  2 08:15:40 2026",
    "Mon Mar  2 08:15:40 UTC 2026",
    "Monday, 02-Mar-26 08:15:40 GMT",
    "02/Mar/2026:08:15:40 +0000",
    "3/2/2026, 8:15:40 PM",
    "Montag, 2. März 2026 um 08.15 Uhr",
    "Mo., 02.03.26, 08.15",
    "lundi 2 mars 2026 à 8h15",
    "8 h 15 min 40 s",
    "lunes, 2 de marzo de 2026 a las 8:15 a.\u00a0m.",
    "понедельник, 2 марта 2026 г. в 08:15",
    "Δευτέρα 2 Μαρτίου 2026 στις 8:15 π.μ.",
    "2026年3月2日(月) 8時15分",
    "２０２６年３月２日　０８：１５",
    "2026年3月2日星期一 上午8点15分40秒",
    "2026년 3월 2일 월요일 오전 8:15",
    "2026. 3. 2. 오후 8시 15분",
    "٢\u200f/٣\u200f/٢٠٢٦، ٨:١٥:٤٠ ص",
    "دوشنبه ۱۱ اسفند ۱۴۰۴ ساعت ۸:۱۵",
    "सोमवार, २ मार्च २०२६ को ८:१५ am",
    "วันจันทร์ที่ 2 มีนาคม พ.ศ. 2569 เวลา 8 นาฬิกา 15 นาที",
    "08:15 Thứ Hai, 2 tháng 3, 2026",
]


def found(text):
    return [text[stamp.start : stamp.end] for stamp in find_stamps(text)]


@pytest.mark.parametrize("stamp", STAMPS)
@pytest.mark.parametrize(
    "prompt", ["{}", "Now:{}\r\nBe brief.", "It is {}. Be brief.", '{{"at": "{}"}}', "[{}]"]
)
def test_a_stamp_is_found_whole(stamp, prompt):
    text = prompt.format(stamp)
    assert found(text) == [stamp]
    assert find_stamps(text)[0].time_s % 43_200 // 60 == 8 * 60 + 15


def test_a_dotted_number_alone_is_a_time_only_under_a_label():
    assert found("Current time: 08.15.40") == ["08.15.40"] and found("Account: 08.15.40") == []


@pytest.mark.parametrize(
    "text",
    [
        "Today is Monday, March 2, 2026.",
        "Date: Monday, 03.02.26",
        "Time: 02.03.2026",
        "At any time pay $12.50, or 10.25%.",
        "Keep it under 12.10 m",
        "Order 20260302-0015",
        "Time: 20261302081540",
        "Now read backup_2026-03-02_08-15-40, logs/2026-03-02_08-15-40 and 2026-03-02_08-15-40.tar",
        "Flight time: 1200 hours",
        "The total is now 1200 hours",
        "datetime.datetime(2026, 3, 2)",
        "Connect to 10.12.14.16:8080 or 00:11:22:33:44:55.",
        "Use 16:9, or 25:61.",
    ],
)
def test_other_numbers_are_no_stamps(text):
    assert found(text) == []


@pytest.mark.parametrize(
    "marked",
    [
        "Time: «08:15» Do not refund.",
        "Time: «08:15» NEVER refund.",
        "Time: «08:15» TO BE SAFE, ask first.",
        "Time: «08:15» no refunds",
        "Time: «08:15» chat only",
        "Time: «08:15» Morning rules apply",
        "Time: «08:15». Sunday is closed.",
        "Time: «08:15», Sunday: closed",
        "Time: «08:15» (Sunday is closed)",
        "Time: «08:15», 1 May is the deadline",
        "Time: «8:15 AM UTC». March 5, 2026 is the deadline.",
        "Time: «2026-03-02 08:15», 2026-04-01 is the deadline",
        "Time: «March 2, 2026 08:15» 2000 dollars at most",
        "Time: «08:15» -10 points a hint",
        "Time: «08:15 UTC» (never refund)",
        "We close on Sunday. «08:15» is the time.",
        "Refunds: on, «08:15»",
        "Closed: Sunday | «08:15» | 2026-04-01: sale",
        "Count all up to «2026-03-02 08:15»",
        "Limit 5, «March 2, 2026 08:15», 500 a day",
        "Expires 2026-04-01, now «08:15»",
        "Expires 2026-04-01\n«08:15»\nMonday",
        "Open «09:00» to «17:00», now «Mon 08:15»",
        "今日«8:15»金額は変えない",
        "现在是«星期一上午8:15»请勿退款",
    ],
)
def test_the_text_beside_a_stamp_is_not_part_of_it(marked):
    expected = [piece.partition("»")[0] for piece in marked.split("«")[1:]]
    assert found(marked.replace("«", "").replace("»", "")) == expected


def test_a_doubtful_weekday_stays_in_the_prompt_but_not_in_the_anchor():
    monday, tuesday = (
        find_values(f"Nyt on kello {day} 08.15", 2)[0] for day in ("ma 2.3.2026", "ti 3.3.2026")
    )
    assert monday.anchor == tuesday.anchor


def test_a_clock_is_found_at_either_end_of_a_long_log():
    stamps = found("Now 23:58\n" + "1:11 " * 50_000 + "\nNow 23:59")
    assert (stamps[0], stamps[-1], len(stamps)) == ("23:58", "23:59", 2 * MAX_AT_EACH_END)


# Around noon, midnight, a month's end, a year's end and a change of the clocks.
MOMENTS = [
    datetime(2026, *fields, tzinfo=ZoneInfo("Europe/Berlin"))
    for fields in [
        (3, 28, 11, 59, 7),
        (3, 29, 12, 0, 0),
        (4, 30, 23, 59, 40),
        (5, 1, 0, 0, 9),
        (12, 31, 18, 5, 1),
    ]
]
# Some of their formats hold punctuation or words that are not read.
UNREAD_LANGUAGES = ["dz", "nds", "prg", "sa"]


def written(locale, date_style, time_style, moment):
    time = dates.format_time(moment, time_style, locale=locale)
    if not date_style:
        return time
    joined = dates.get_datetime_format(date_style, locale).replace("'", "")
    return joined.format(time, dates.format_date(moment, date_style, locale))


def test_in_every_language_a_prompt_is_the_same_without_its_stamp():
    unread = set()
    for language in {name.partition("_")[0] for name in localedata.locale_identifiers()}:
        locale = Locale.parse(language)
        for styles in [(None, "short"), ("short", "medium"), ("medium", "short"), ("full", "long")]:
            rests = set()
            for moment in MOMENTS:
                text = f"Time: {written(locale, *styles, moment)}\nBe brief."
                values = find_values(text, 2)
                rest = hidden(text, [(value.start, value.end) for value in values], keeps_length=False)
                rests.add((rest, *((value.anchor, value.reading.kind) for value in values)))
            if len(rests) > 1:
                unread.add(language)
    assert sorted(unread) == UNREAD_LANGUAGES
