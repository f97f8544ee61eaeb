"""Each screen of the page, in headless Chromium, against a real server."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from earmark.index import Index
from earmark.server.access import Access
from earmark.server.serving import Server
from examples import sounds
from tests.conftest import build_library, concatenate_audio, cut_excerpt

MARKUP = "=<img src=x onerror=alert(1)>"
TOKEN = "page-token-0123456789"
JINGLE = cut_excerpt(build_library()["music/0"], 0, 6)
BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--no-proxy-server",
    "--use-fake-ui-for-media-stream",
    "--use-fake-device-for-media-stream",
]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def page_server(directory):
    endings = {"low/0": JINGLE, "high/0": JINGLE, "low/1": JINGLE[:24000], "music/1": []}
    (directory / "clip.wav").write_bytes(
        sounds.encode_wav(
            sounds.add_noise(concatenate_audio(sounds.synthesise_voice(70, 2), JINGLE), 20)
        )
    )
    (directory / "jingle.wav").write_bytes(sounds.encode_wav(JINGLE))
    with Index(directory / "index") as index:
        index.create_collection("empty")
        for number, (id, ending) in enumerate(endings.items(), 1):
            samples = build_library()[id]
            path = directory / f"{number}.wav"
            path.write_bytes(
                sounds.encode_wav(concatenate_audio(samples[:64000], ending, samples[64000:96000]))
            )
            id = MARKUP if number == 4 else f"call-{number}"
            index.add(path, id=id, labels={"team": MARKUP if number == 4 else "sales"})
        access = Access(write_tokens=[TOKEN])
        with Server(index, http_port=0, audio_roots=[directory], access=access) as server:
            server.index = index
            yield server


@pytest.fixture(scope="module")
def browser(directory, page_server):
    executable = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not executable and not os.environ.get("CI"):
        pytest.skip("the page's tests need `chromium` on PATH, or its path in CHROMIUM")
    flags = [*BROWSER_FLAGS, f"--use-file-for-fake-audio-capture={directory / 'jingle.wav'}"]
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=executable, args=flags)
        yield launched
        launched.close()


@pytest.fixture
def page(browser, page_server, request):
    """Fails on a script error or a policy violation. SCREENSHOTS names a directory for images."""
    context = browser.new_context(
        base_url=f"http://{page_server.http_address}", viewport={"width": 1100, "height": 860}
    )
    opened, errors = context.new_page(), []
    opened.set_default_timeout(60_000)
    opened.add_init_script(f"sessionStorage.token ??= {TOKEN!r}")
    opened.on("pageerror", lambda error: errors.append(error))
    opened.on("dialog", lambda dialog: errors.append(dialog.message))
    opened.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    yield opened
    for width in 1100, 360:
        opened.set_viewport_size({"width": width, "height": 860})
        if output_directory := os.environ.get("SCREENSHOTS"):
            opened.wait_for_timeout(500)
            opened.screenshot(path=f"{output_directory}/{request.node.name}-{width}.png")
    opened.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    assert not errors and not opened.locator("main img").count()
    context.close()


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def wait_until_playing(page):
    expect(page.locator("audio")).to_be_visible()
    page.wait_for_function("() => document.querySelector('audio').duration > 1")


def test_search_screen_compares_clip_and_match(page, directory):
    page.goto("/")
    expect(page.get_by_role("status")).to_contain_text("Choose, drop or record")
    page.set_input_files("input[type=file]", directory / "clip.wav")
    expect(page.get_by_role("heading", name="Matches: 3")).to_be_visible()
    expect(page.locator(".waveform")).to_have_count(2)
    expect(page.locator(".waveform canvas").first).to_be_visible()
    # The axis has the clip's 8 s and a margin of 2 s on each side. The jingle starts 2 s in.
    left = page.locator(".matched-span").first.evaluate("span => parseFloat(span.style.left)")
    assert left == pytest.approx(100 * 4 / 12, abs=4)
    get_button(page, "Play").press("Enter")
    get_button(page, "Hear the match").press("Enter")
    expect(get_button(page, "Hear the match")).to_have_attribute("aria-pressed", "true")
    page.wait_for_function("() => document.querySelector('[type=range]').value > 0.2")


def test_search_screen_records_and_reports_errors(page, directory):
    page.goto("/#collection=empty")
    page.set_input_files("input[type=file]", directory / "clip.wav")
    expect(page.get_by_role("status")).to_contain_text("No recording matches clip.wav")
    page.get_by_label("Collection").select_option("default")
    expect(page.get_by_role("heading", name="Matches: 3")).to_be_visible()
    page.set_input_files(
        "input[type=file]", {"name": "a.wav", "mimeType": "audio/wav", "buffer": b"junk"}
    )
    expect(page.get_by_role("alert").last).to_contain_text("audio")
    get_button(page, "Record").click()
    expect(get_button(page, "Stop recording")).to_be_visible()
    page.wait_for_timeout(4000)
    get_button(page, "Stop recording").click()
    expect(page.get_by_role("heading", name="Clip: microphone")).to_be_visible()


def test_recordings_screen_uploads_edits_filters_and_deletes(page, page_server, directory):
    page.goto("/#screen=recordings")
    expect(page.get_by_role("cell", name=f"team={MARKUP}")).to_be_visible()
    page.set_input_files("input[type=file]", directory / "jingle.wav")
    get_button(page, "Edit jingle.wav").click()
    page_server.index.update("jingle.wav", labels={"concurrent": "kept"})
    page.get_by_label("Key").fill("state")
    page.get_by_label("Value").fill("a=b")
    page.keyboard.press("Enter")
    expect(page.get_by_role("cell", name="concurrent=kept, state=a=b")).to_be_visible()
    get_button(page, "Delete jingle.wav").click()
    get_button(page, "Cancel").click()
    get_button(page, "Delete jingle.wav").click()
    page.goto("/#screen=recordings&collection=empty")
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.go_back()
    get_button(page, "Delete jingle.wav").click()
    get_button(page, "Delete").click()
    expect(page.locator("tbody tr")).to_have_count(4)
    assert page_server.index.stats().recordings == 4
    page.get_by_text("Filters").click()
    page.get_by_label("Id prefix").fill("call-")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(3)
    page.reload()
    expect(page.get_by_label("Id prefix")).to_have_value("call-")
    expect(page.locator("tbody tr")).to_have_count(3)


def test_audit_screen_sorts_plays_and_downloads(page, directory):
    page.goto("/#screen=audit")
    page.set_input_files("input[type=file]", directory / "jingle.wav")
    get_button(page, "Run the audit").click()
    expect(page.get_by_text("2 played")).to_be_visible()
    get_button(page, "Status").click()
    expect(page.locator("tbody strong")).to_have_text(["missing", "partial", "played", "played"])
    assert "sort=Status" in page.url
    with page.expect_download() as download:
        get_button(page, "Download CSV").click()
    rows = [*csv.DictReader(Path(download.value.path()).read_text("utf-8-sig").splitlines())]
    assert (rows[0]["id"], rows[0]["label:team"]) == (f"'{MARKUP}", f"'{MARKUP}")
    get_button(page, "Play call-1").click()
    wait_until_playing(page)


def test_duplicates_screen_lists_spans(page):
    page.goto("/#screen=duplicates")
    get_button(page, "Find duplicates").click()
    expect(page.locator("summary", has_text="copies of").first).to_be_visible()
    get_button(page, "Play call-1").first.click()
    wait_until_playing(page)


def test_clusters_screen_plays_points_from_the_keyboard(page):
    page.goto("/#screen=clusters&submitted=true")
    expect(page.locator("circle")).to_have_count(4)
    page.locator("circle").first.focus()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    wait_until_playing(page)


def test_monitor_screen_draws_occurrences_and_outages(page):
    def create_line(station, start_minute, end_minute, **fields):
        times = [f"2026-03-02T09:{minute:02}:00+00:00" for minute in (start_minute, end_minute)]
        fields |= {"query_start_time": times[0], "query_end_time": times[1]}
        return json.dumps({"stream_id": station, "event_id": f"{station}@{start_minute}", **fields})

    event = {"kind": "final", "id": "call-1", "played_fraction": 1, "start_seconds": 8}
    lines = [create_line("fm1", 0, 1, **event), create_line(MARKUP, 39, 40, **event)]
    lines += [create_line("fm1", 20, 30, kind="outage", cause="silent"), '{"kind": "fin']
    page.goto("/#screen=monitor")
    log = {"name": "log.jsonl", "mimeType": "text/plain", "buffer": "\n".join(lines).encode()}
    page.set_input_files("input[type=file]", log)
    expect(page.locator("h3")).to_have_text([MARKUP, "fm1"])
    style = page.locator(".outage").evaluate("mark => [mark.style.left, mark.style.width]")
    assert style == ["50%", "25%"]
    page.get_by_text("Outages: 1, for 10:00.0").click()
    expect(page.get_by_role("cell", name="Outage: silent")).to_be_visible()


def test_page_asks_for_a_token(page):
    page.add_init_script("sessionStorage.token = 'revoked'")
    page.goto("/#screen=recordings")
    page.get_by_label("Token", exact=True).fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(4)
    assert TOKEN not in page.url
