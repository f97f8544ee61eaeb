"""Manifests, however they were saved."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from earmark.api import InvalidInputError
from earmark.clients.file_discovery import RequestedFile
from earmark.clients.manifest import read_manifest

TIME = "2026-03-01T09:30:00+01:00"
DIALECTS = {
    "plain": f"path,id,time,agent\na.wav,007,{TIME},Zoë\n",
    "Excel": f"\ufeffsep=;\r\nPath;ID;Time;agent;;\r\na.wav;007;{TIME};Zoë;;\r\n;;;;;\r\n",
    "titled": f'Calls, March\n\n"agent", "path", "id", "time"\n"Zoë", "a.wav", "007", "{TIME}"',
    "tabs": "id\tpath\trecorded_at\tlabels\r007\ta.wav\t2026-03-01 09:30\tagent=Zoë\r",
    "spaced": f"Path,Id,Recorded At,agent\na.wav,007,{TIME},Zoë",
    "JSON": f'{{"path": "a.wav", "id": "007", "time": "{TIME}", "labels": {{"agent": "Zoë"}}}}\n\n',
    "flat JSON": f'{{"path": "a.wav", "id": "007", "time": "{TIME}", "agent": "Zoë"}}',
}


@pytest.fixture
def read(tmp_path):
    def read(content, zone="Europe/Paris", time_format=None):
        (tmp_path / "m").write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_manifest(tmp_path / "m", zone and ZoneInfo(zone), time_format))

    return read


@pytest.mark.parametrize("dialect", DIALECTS)
def test_manifest_dialects_give_same_request(read, tmp_path, dialect):
    expected = RequestedFile(
        tmp_path / "a.wav", "007", {"agent": "Zoë"}, datetime.fromisoformat(TIME)
    )
    assert read(DIALECTS[dialect]) == [expected]


def test_manifest_keeps_number_spelling_and_defaults_id_to_path(read, tmp_path):
    first, second = read('{"path": "a", "id": 1.10, "n": 1e3, "ok": true}\n{"path": "../b"}')
    assert (first.id, first.labels) == ("1.10", {"n": "1e3", "ok": "true"})
    assert second.id == str(tmp_path.parent / "b")


@pytest.mark.parametrize(
    ("row", "zone", "cause"),
    [
        ("b.wav,b,01/02/2026 09:30", "UTC", "--time-format"),
        ("b.wav,b,2026-02-01 09:30", None, "no zone"),
        ("b.wav,b,2026-10-25 02:30", "Europe/Paris", "clocks"),
        ("b.wav,a,", None, "line 2 too"),
        ('b.wav,"12" single,', None, "can't be read"),
        ('b.wav,"unclosed,', None, "can't be read"),
        ("b.wav,b,1701011200000", "UTC", "ISO 8601"),
        ("b.wav,b,09:30", "UTC", "ISO 8601"),
        (",b,", None, "path is missing"),
        ("b, the sequel.wav,b,,x", None, "no column"),
    ],
)
def test_invalid_row_fails_alone_with_line_number(read, row, zone, cause):
    first, invalid, last = read(f"path,id,time\na.wav,a,\n{row}\nc.wav,c,", zone)
    assert (
        (first.id, last.id) == ("a", "c") and invalid.id.endswith("/m:3") and cause in invalid.error
    )


def test_manifest_applies_time_format(read):
    (row,) = read("path,time\na.wav,01/03/2026 09:30", time_format="%d/%m/%Y %H:%M")
    assert row.recorded_at.isoformat() == TIME


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path\nZoë.wav".encode("cp1252"), "UTF-8"),
        ("path\na.wav".encode("utf-16"), "UTF-8"),
        ("file,id\na.wav,1", "`path` column"),
        ("path,time,recorded_at\na,,", "two columns"),
        ('path,"id\na.wav\nb.wav\n', "line 3"),
    ],
)
def test_unreadable_manifest_raises_cause(read, content, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read(content)


def test_json_null_removes_label_and_time(read):
    (row,) = read('{"path": "a.wav", "agent": null, "time": null}')
    assert (row.labels, row.remove_labels, row.remove_recorded_at) == ({}, {"agent"}, True)


@pytest.mark.parametrize(
    "rows",
    [
        ["path,note", 'a.wav,"urgent', "b.wav,new", 'c.wav,the 12"'],
        ["note,path", '"urgent,a.wav', "new,b.wav", 'the 12",c.wav'],
    ],
)
def test_stray_quote_fails_only_its_row(read, rows):
    invalid, *others = read("\n".join(rows))
    assert invalid.id.endswith(":2") and "closes on line 4" in invalid.error
    assert [row.file.name for row in others] == ["b.wav", "c.wav"]


@pytest.mark.parametrize("content", ['path,note\na.wav,"x,\ny, z"', 'note,path\n"x,\ny, z",a.wav'])
def test_manifest_accepts_multiline_cell(read, content):
    (row,) = read(content)
    assert row.labels == {"note": "x,\ny, z"}


@pytest.mark.parametrize(
    ("headings", "cells", "time_format"),
    [
        ("time", "2026-07-02 09:00:00 UTC", "%Y-%m-%d %H:%M:%S %Z"),
        ("time", "2026-07-02 09:00:00 UTC", None),
        ("time", "02/07/2026 09:00Z", "%d/%m/%Y %H:%MZ"),
        ("time", "02/07/2026 11:00 CEST", "%d/%m/%Y %H:%M CEST"),
        ("date,time", "2026-07-02,11:00:00", None),
        ("Date,Start Time", "02/07/2026,11:00 AM", "%d/%m/%Y %I:%M %p"),
        ("Timestamp", "2026-07-02T09:00Z", None),
    ],
)
def test_manifest_reads_time_in_its_zone(read, headings, cells, time_format):
    (row,) = read(f"path,{headings}\na.wav,{cells}", time_format=time_format)
    assert row.recorded_at == datetime.fromisoformat("2026-07-02T09:00Z")


def test_manifest_rejects_abbreviation_of_other_zone(read):
    (row,) = read("path,time\na.wav,2026-07-02 11:00 EDT", time_format="%Y-%m-%d %H:%M EDT")
    assert "isn't in the zone Europe/Paris" in row.error


@pytest.mark.parametrize("time_format", ["%H:%M:%S", "%d/%m %H:%M", "%Y-%m-%d %I:%M", "%Q"])
def test_manifest_rejects_incomplete_time_format(read, time_format):
    with pytest.raises(InvalidInputError, match="the time format"):
        read("path,time\na.wav,11:00:00", time_format=time_format)
