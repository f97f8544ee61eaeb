"""Live streams and logger files: one final event for each occurrence."""

import queue
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import soxr

from benchmarks.synthetic import to_pcm
from earmark.api import Audio, InvalidInputError, LiveAudio, NotFoundError, PcmFormat
from examples import sounds
from tests.conftest import add_all, build_library, concatenate_audio, cut_excerpt
from tests.test_decoding import encode
from training import effects

PCM = PcmFormat(8000)
BED = build_library()["music/1"] * 0.25
ADVERTS = {
    "long": build_library()["high/0"],
    "short cut": cut_excerpt(build_library()["high/0"], 0, 10),
    "new ending": concatenate_audio(
        cut_excerpt(build_library()["high/0"], 0, 15), sounds.synthesise_voice(70, 5, pitch=230)
    ),
    "bed, him": cut_excerpt(BED + build_library()["low/0"], 0, 12),
    "bed, her": cut_excerpt(BED + build_library()["high/1"], 0, 12),
    "sting": sounds.synthesise_music(71, 3),
}
# Each part: the version that played, its samples, and its played fraction.
SCHEDULE = [
    (None, sounds.synthesise_voice(72, 7), 0),
    ("long", ADVERTS["long"], 1),
    ("new ending", ADVERTS["new ending"], 1),
    (None, sounds.synthesise_music(72, 5), 0),
    ("short cut", ADVERTS["short cut"], 1),
    ("sting", ADVERTS["sting"], 1),
    ("sting", ADVERTS["sting"], 1),
    ("bed, her", soxr.resample(ADVERTS["bed, her"], 8000 * 1.04, 8000), 1),
    (None, cut_excerpt(BED + sounds.synthesise_voice(73, 20, pitch=160), 0, 12), 0),
    ("bed, him", cut_excerpt(ADVERTS["bed, him"], 0, 6), 0.5),
    (None, sounds.synthesise_voice(74, 9), 0),
]
STREAM = sounds.add_noise(concatenate_audio(*(samples for _, samples, _ in SCHEDULE)), 25)
STARTS = np.cumsum([0, *(len(samples) / 8000 for _, samples, _ in SCHEDULE)])
EXPECTED_FINALS = [
    (id, start, fraction) for (id, _, fraction), start in zip(SCHEDULE, STARTS, strict=False) if id
]


def split_randomly(content, max_size=3001):
    cuts = np.random.default_rng(0).integers(1, max_size, len(content) // 10).cumsum().tolist()
    ends = [end for end in cuts if end < len(content)]
    return [content[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


def select_finals(events):
    return [event for event in events if event.kind == "final"]


def summarise_finals(events):
    return [
        (
            event.match.id,
            pytest.approx(event.match.query_start_seconds, abs=0.5),
            pytest.approx(event.played_fraction, abs=0.08),
        )
        for event in select_finals(events)
    ]


@pytest.mark.parametrize(
    "source",
    [
        lambda: LiveAudio(split_randomly(to_pcm(STREAM)), pcm=PCM),
        lambda: LiveAudio(split_randomly(encode("mp3", "libmp3lame", 22050, STREAM)[777:])),
        lambda: LiveAudio(split_randomly(encode("adts", "aac", 22050, STREAM)[333:])),
        lambda: Audio(encode("mp4", "aac", 16000, STREAM)),
    ],
    ids=["pcm", "mp3", "aac", "file"],
)
def test_monitor_emits_one_final_event_per_occurrence(archive, source):
    add_all(archive, ADVERTS)
    events = list(archive.monitor(source()))
    assert summarise_finals(events) == EXPECTED_FINALS
    kinds_by_id = {}
    for event in events:
        kinds_by_id.setdefault(event.id, []).append(event.kind)
    assert [kinds_by_id.pop(event.id) for event in select_finals(events)] == [
        ["provisional", "final"]
    ] * len(EXPECTED_FINALS)
    assert all(event_kinds == ["provisional", "retracted"] for event_kinds in kinds_by_id.values())


@pytest.mark.parametrize("format", [None, ("mp3", "libmp3lame"), ("adts", "aac")])
def test_monitor_emits_provisional_event_for_advert_added_during_stream(archive, format):
    samples = concatenate_audio(sounds.synthesise_voice(75, 10), cut_excerpt(ADVERTS["long"], 0, 3))
    content = encode(*format, 22050, samples) if format else to_pcm(samples)
    acknowledgements = queue.SimpleQueue()

    def iter_chunks():
        yield content[: len(content) // 2]
        add_all(archive, {"long": ADVERTS["long"]})
        yield from split_randomly(content[len(content) // 2 :])
        assert acknowledgements.get(timeout=30)

    events = archive.monitor(LiveAudio(iter_chunks(), pcm=None if format else PCM))
    provisional = next(events)
    acknowledgements.put(True)
    assert (provisional.kind, provisional.match.id) == ("provisional", "long")
    assert [(event.id, event.kind) for event in events] == [(provisional.id, "retracted")]


def test_monitor_repeats_no_event_after_reconnect(archive):
    add_all(archive, ADVERTS)
    start = datetime(2026, 5, 1, 6, tzinfo=UTC)

    def monitor_from(start_seconds, **options):
        audio = LiveAudio([to_pcm(STREAM[round(start_seconds * 8000) :])], pcm=PCM)
        stream_options = {"stream_id": "fm", "start_time": start, "offset_seconds": start_seconds}
        return select_finals(archive.monitor(audio, **stream_options, **options))

    all_events = monitor_from(0)
    assert abs(all_events[0].match.query_start_time - start - timedelta(seconds=7)) < timedelta(
        seconds=0.3
    )
    assert [event.id for event in monitor_from(0, finals_only=True)] == [
        event.id for event in all_events
    ]
    assert [event.id for event in monitor_from(14.321)] == [event.id for event in all_events]
    assert [e.id for e in monitor_from(20.5, last_event_id=all_events[3].id)] == [
        e.id for e in all_events[4:]
    ]
    with pytest.raises(InvalidInputError, match="last_event_id"):
        monitor_from(0, last_event_id="other@12")


def test_monitor_rejects_invalid_streams_and_reports_decode_errors(archive):
    for source, cause in [
        (LiveAudio([b"<html>" * 9999]), "not a readable"),
        (LiveAudio(["text"]), "bytes"),
        (LiveAudio([bytes(99)], pcm=PcmFormat(5)), "sample_rate"),
        ([bytes(99)], "LiveAudio"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            list(archive.monitor(source))
    with pytest.raises(NotFoundError):
        list(archive.collection("typo").monitor(LiveAudio([bytes(99)], pcm=PCM)))
    errors = []
    assert (
        list(archive.monitor(Audio(sounds.encode_wav(STREAM)[:99999]), on_damage=errors.append))
        == []
    )
    assert len(errors) == 1 and "bytes in its header" in errors[0]


def test_monitor_orders_ids_of_adverts_joined_late(index):
    add_all(index, {"a": build_library()["low/2"], "b": build_library()["high/2"]})
    parts = (
        sounds.synthesise_voice(76, 10),
        cut_excerpt(build_library()["low/2"], 0, 6),
        cut_excerpt(build_library()["high/2"], 6, 14),
    )
    stream = concatenate_audio(*parts, cut_excerpt(build_library()["low/2"], 12, 8))

    def collect_ids(start_seconds=0, **options):
        audio = LiveAudio([to_pcm(stream[start_seconds * 8000 :])], pcm=PCM)
        return [
            e.id
            for e in select_finals(index.monitor(audio, offset_seconds=start_seconds, **options))
        ]

    assert collect_ids() == collect_ids(finals_only=True) == ["@10", "@16", "@30"]
    assert (collect_ids(12, last_event_id="@10"), collect_ids(last_event_id="@30")) == (
        ["@16", "@30"],
        [],
    )


@pytest.mark.parametrize("muted_seconds", [3, 14])
def test_played_fraction_excludes_muted_part(client, muted_seconds):
    add_all(client, {"long": ADVERTS["long"]})
    muted = ADVERTS["long"].copy()
    muted[3 * 8000 :][: muted_seconds * 8000] = 0
    stream = concatenate_audio(
        sounds.synthesise_voice(77, 5), muted, sounds.synthesise_voice(78, 5)
    )
    assert summarise_finals(client.monitor(LiveAudio([to_pcm(stream)], pcm=PCM))) == [
        ("long", 5, 1 - muted_seconds / 20)
    ]


@pytest.mark.parametrize("pause_seconds", [0.4, 2])
def test_monitor_emits_one_event_for_shortened_pauses(client, pause_seconds):
    phrases = np.split(ADVERTS["long"], 8)
    pause = np.zeros(int(pause_seconds * 8000))
    add_all(
        client,
        {"long": concatenate_audio(*(part for phrase in phrases for part in (phrase, pause)))},
    )
    stream = concatenate_audio(
        sounds.synthesise_voice(77, 5), *phrases, sounds.synthesise_voice(78, 5)
    )
    (event,) = select_finals(client.monitor(LiveAudio([to_pcm(stream)], pcm=PCM)))
    assert event.match.query_start_seconds == pytest.approx(5, abs=0.5)
    assert event.match.query_end_seconds == pytest.approx(25, abs=0.5)
    assert event.played_fraction > 0.85


def test_monitor_emits_no_final_event_when_source_fails(archive):
    def iter_chunks():
        yield to_pcm(cut_excerpt(ADVERTS["long"], 0, 6))
        raise ConnectionResetError

    add_all(archive, {"long": ADVERTS["long"]})
    events = []
    with pytest.raises(ConnectionResetError):
        events.extend(archive.monitor(LiveAudio(iter_chunks(), pcm=PCM)))
    assert select_finals(events) == []


def synthesise_speech(seed, seconds, pitch=150):
    return sounds.synthesise_voice(200 + seed, seconds, pitch=pitch)


def monitor_parts(archive, *parts):
    audio = LiveAudio([to_pcm(0.5 * concatenate_audio(*parts))], pcm=PCM)
    return summarise_finals(archive.monitor(audio, finals_only=True))


def test_monitor_distinguishes_cut_downs_from_full_version(client):
    adverts, parts, expected = {}, [], []
    for index, id in enumerate(["low/1", "high/2", "low/3", "music/2"]):
        full = build_library()[id]
        cut_seconds = [10.02, 10.015, 0, 5.02][index]
        short = cut_excerpt(full, cut_seconds, 9.9)
        adverts |= {f"full/{index}": full, f"short/{index}": short}
        # The stream's steps align with the full version's, which therefore agrees better.
        start = 46.08 * index + 4.096 + cut_seconds % 0.128
        parts += [synthesise_speech(index, 46.08)[: round((start - 46.08 * index) * 8000)], short]
        parts += [synthesise_speech(10 + index, 6), full]
        parts.append(np.zeros(round(46.08 * 8000) * (index + 1) - sum(map(len, parts))))
        expected += [(f"short/{index}", start, 1), (f"full/{index}", start + 15.9, 1)]
    add_all(client, adverts)
    assert monitor_parts(client, *parts) == expected


@pytest.mark.parametrize("link_seconds", [8, 24])
def test_monitor_continues_song_through_talk_over(client, link_seconds):
    song, sting = sounds.synthesise_music(80, 16 + link_seconds), ADVERTS["sting"]
    add_all(client, {"song": song, "sting": sting})
    link = concatenate_audio(synthesise_speech(0, 2), sting, synthesise_speech(1, link_seconds - 5))
    ducked = song.copy()
    ducked[8 * 8000 : -8 * 8000] = link + 0.01 * ducked[8 * 8000 : -8 * 8000]
    assert monitor_parts(client, synthesise_speech(2, 5), ducked, synthesise_speech(3, 5)) == [
        ("song", 5, 16 / (16 + link_seconds)),
        ("sting", 15, 1),
    ]


def test_monitor_joins_edit_but_not_restart(client):
    advert = ADVERTS["long"]
    add_all(client, {"long": advert})
    edit = cut_excerpt(advert, 0, 6), cut_excerpt(advert, 14, 6)
    restart = cut_excerpt(advert, 0, 6), advert
    assert monitor_parts(
        client,
        synthesise_speech(0, 4),
        *edit,
        synthesise_speech(1, 4),
        *restart,
        synthesise_speech(2, 4),
    ) == [
        ("long", 4, 0.6),
        ("long", 20, 0.3),
        ("long", 26, 1),
    ]


@pytest.mark.parametrize("period_seconds", [1.7, 3.03, 5.1])
def test_monitor_emits_one_event_per_playback_of_loop(client, period_seconds):
    loop, seconds = np.tile(sounds.synthesise_music(81, period_seconds), 6), 6 * period_seconds
    add_all(client, {"loop": loop})
    assert monitor_parts(
        client,
        synthesise_speech(0, 8),
        loop,
        synthesise_speech(1, 8),
        loop,
        loop,
        synthesise_speech(2, 8),
    ) == [("loop", start, 1) for start in (8, 16 + seconds, 16 + 2 * seconds)]


@pytest.mark.parametrize("seed", range(3))
def test_monitor_ignores_other_voice_over_same_music(client, seed):
    music = cut_excerpt(build_library()[f"music/{seed}"], 0, 12)
    advert, other = (
        effects.mix_at_snr(music, synthesise_speech(base + seed, 12), 0) for base in (20, 30)
    )
    add_all(client, {"advert": advert})
    with_talk = effects.mix_at_snr(advert, synthesise_speech(40, 12, pitch=200), 3)
    parts = (
        other,
        synthesise_speech(0, 4),
        sounds.add_noise(advert, 5),
        synthesise_speech(1, 4),
        with_talk,
        music,
    )
    assert monitor_parts(client, *parts) == [("advert", 16, 1), ("advert", 32, 1)]


def test_monitor_finds_excerpts_between_speech(filled):
    parts, expected = [], []
    for index, (id, samples) in enumerate(build_library().items()):
        parts += [synthesise_speech(index, 3 + index / 7), cut_excerpt(samples, 0.83 * index, 10)]
        expected.append((id, sum(map(len, parts)) / 8000 - 10, 0.5))
    assert monitor_parts(filled, *parts) == expected
