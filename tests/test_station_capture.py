"""A station's clock, splicing, outages and list, with simulated times."""

import contextlib
import itertools
import multiprocessing

import numpy as np
import pytest

from earmark.api import InvalidInputError
from earmark.clients.monitoring.blocks import SAMPLE_RATE, Block, Interruption, StreamError
from earmark.clients.monitoring.decoding import DecoderPool
from earmark.clients.monitoring.outages import OutageTracker
from earmark.clients.monitoring.progressive import ArrivalClock
from earmark.clients.monitoring.splicing import splice_block
from earmark.clients.monitoring.station_list import Station, read_station_list
from examples import sounds

NOISE = np.random.default_rng(0).normal(0, 0.1, 30 * SAMPLE_RATE).astype(np.float32)


def date_arrivals(arrival_times):
    """Return the blocks of a stream in which 0.25 s of audio arrives at each time."""
    clock = ArrivalClock()
    blocks = [b for time in arrival_times for b in clock.add(NOISE[:2000], time, time)]
    return [*blocks, *clock.flush()]


def get_gaps(blocks):
    pairs = itertools.pairwise(blocks)
    return [(a.end_time, b.start_time) for a, b in pairs if not b.is_continuous]


def cut_block(start_seconds, end_seconds, time_error=0):
    samples = NOISE[start_seconds * SAMPLE_RATE : end_seconds * SAMPLE_RATE]
    return Block(samples, start_seconds + time_error, False)


def test_arrival_clock_dates_burst_before_connection():
    blocks = date_arrivals(np.maximum(116, np.arange(100.25, 130, 0.25)))
    assert (blocks[0].start_time, get_gaps(blocks)) == (100, [])


def test_arrival_clock_finds_no_gap_if_stream_catches_up():
    times = np.arange(100.25, 130, 0.25)
    blocks = date_arrivals(np.where((times > 110) & (times < 118), 118, times))
    assert (blocks[-1].end_time, get_gaps(blocks)) == (129.75, [])


def test_arrival_clock_finds_gap_if_stream_skips():
    times = np.arange(100.25, 130, 0.25)
    assert get_gaps(date_arrivals(times[(times <= 110) | (times > 118)])) == [(110, 118)]


@pytest.mark.parametrize("clock_ratio", [0.998, 1.002])
def test_arrival_clock_follows_drift(clock_ratio):
    times = np.arange(0.25, 1500, 0.25) * clock_ratio
    blocks = date_arrivals(times)
    assert (blocks[-1].end_time, get_gaps(blocks)) == (pytest.approx(times[-1], abs=0.1), [])


@pytest.mark.parametrize("time_error", [-0.7, 0, 0.7])
def test_splice_block_removes_repeated_audio_exactly(time_error):
    block = splice_block(cut_block(0, 10), cut_block(4, 14, time_error), False)
    assert block.is_continuous
    np.testing.assert_array_equal(block.samples, cut_block(10, 14).samples)


@pytest.mark.parametrize("silent_seconds", [0, 3])
def test_splice_block_removes_stale_burst_of_stalled_source(silent_seconds):
    tail = cut_block(0, 10)
    tail = tail._replace(samples=np.pad(tail.samples, (0, silent_seconds * SAMPLE_RATE)))
    stale_burst = Block(tail.samples[4 * SAMPLE_RATE :], 15, False)
    assert len(splice_block(tail, stale_burst, False).samples) == 0


def test_splice_block_removes_stale_burst_whose_end_is_still_in_decoder():
    stale_burst = Block(NOISE[4 * SAMPLE_RATE : 10 * SAMPLE_RATE - 3500], 15, False)
    assert len(splice_block(cut_block(0, 10), stale_burst, False).samples) == 0


def test_splice_block_keeps_different_audio_and_gaps():
    for block in cut_block(20, 30, time_error=-16), cut_block(12, 20):
        spliced = splice_block(cut_block(0, 10), block, False)
        assert not spliced.is_continuous
        assert (spliced.start_time, len(spliced.samples)) == (block.start_time, len(block.samples))


def test_outage_tracker_reports_gap_with_first_cause_and_silence():
    tracker = OutageTracker(0, (outages := []).append)
    tracker.add_block(cut_block(0, 4))
    tracker.record_interruption(Interruption("stalled", ""))
    tracker.record_interruption(Interruption("disconnected", ""))
    block = cut_block(10, 30)
    samples = block.samples.copy()
    samples[SAMPLE_RATE : 4 * SAMPLE_RATE] = samples[8 * SAMPLE_RATE : 14 * SAMPLE_RATE] = 0
    tracker.add_block(block._replace(samples=samples))
    assert [(outage.interruption.cause, outage[:2]) for outage in outages] == [
        ("stalled", pytest.approx((4, 10), abs=0.1)),
        ("silent", pytest.approx((18, 24), abs=0.1)),
    ]


def test_outage_tracker_reports_short_silence_after_gap():
    tracker = OutageTracker(0, (outages := []).append)
    tracker.add_block(Block(np.pad(NOISE, (3 * SAMPLE_RATE, 0)), 10, False))
    assert [outage[:2] for outage in outages] == [(0, 10), pytest.approx((10, 13), abs=0.1)]


def test_outage_tracker_reports_long_gap_in_adjoining_parts():
    tracker = OutageTracker(0, (outages := []).append)
    for now in range(10, 700, 10):
        tracker.record_interruption(Interruption("disconnected", ""))
        tracker.report_long_gap(now)
    tracker.add_block(cut_block(0, 1, time_error=700))
    assert [outage[:2] for outage in outages] == [(0, 310), (310, 620), (620, 700)]
    assert {outage.interruption.cause for outage in outages} == {"disconnected"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.csv", "id,url\nfm1,http://127.0.0.1/a\n"),
        ("list.csv", "\ufeffStations\r\nName;URL;Town\r\nfm1; http://127.0.0.1/a;Ely\r\n;;\r\n"),
        ("list.toml", '[[stations]]\nid = "fm1"\nurl = "http://127.0.0.1/a"'),
        ("list.toml", '[stations.fm1]\nurl = "http://127.0.0.1/a"'),
    ],
)
def test_read_station_list_accepts_csv_and_toml(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_station_list(tmp_path / name) == [Station("fm1", "http://127.0.0.1/a")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "lists no stations"),
        ("fm1,file:///tmp/a.mp3", "line 2: the station's url must be"),
        ("fm1,http://127.0.0.1/a\nfm1,http://127.0.0.1/b", "line 3: two stations have the id"),
    ],
)
def test_read_station_list_rejects_invalid_rows(tmp_path, rows, message):
    (path := tmp_path / "list.csv").write_text(f"id,url\n{rows}")
    with pytest.raises(InvalidInputError, match=message):
        read_station_list(path)


def test_arrival_clock_keeps_time_of_audio_that_waited_during_sleep():
    clock = ArrivalClock()
    blocks = [
        b for time in np.arange(100.25, 110.1, 0.25) for b in clock.add(NOISE[:2000], time, time)
    ]
    (block,) = clock.add(NOISE[:2000], 112.5, 110, sleep_seconds=2.5)
    assert (block.start_time, block.is_continuous) == (blocks[-1].end_time, True)


@pytest.fixture(scope="module")
def decoders():
    with contextlib.closing(DecoderPool(1)) as pool:
        yield pool


def test_decoder_pool_returns_long_output_in_bounded_parts(decoders):
    samples = np.tile(NOISE, 5)
    parts = list(decoders.decode_stream([sounds.encode_wav(samples)]))
    assert max(map(len, parts)) < 62 * SAMPLE_RATE
    np.testing.assert_allclose(np.concatenate(parts), samples, atol=1e-4)


def test_decoder_pool_replaces_crashed_process():
    content, earlier_children = sounds.encode_wav(NOISE), set(multiprocessing.active_children())
    with contextlib.closing(DecoderPool(1)) as pool:
        (worker,) = set(multiprocessing.active_children()) - earlier_children
        stream = pool.decode_stream([content[:100_000], content[100_000:]])
        next(stream)
        worker.kill()
        with pytest.raises(StreamError, match="the decoding process crashed"):
            next(stream)
        assert len(pool.decode_segment(content)) == len(NOISE)


def test_decoder_pool_reports_data_that_is_not_audio(decoders):
    with pytest.raises(StreamError, match="not a readable audio file"):
        list(decoders.decode_stream([b"<html>" * 9000]))
