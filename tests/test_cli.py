import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from matplotlib import image

from earmark.api import InvalidInputError
from earmark.api.output_files import replace_file
from earmark.clients.cli import main
from examples import sounds
from tests.conftest import build_library, cut_excerpt


@pytest.fixture(params=["--index", "--server"])
def earmark(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    location = "db" if request.param == "--index" else request.getfixturevalue("server").address
    for id in "low/0", "low/1", "music/0":
        write_wav(f"audio/{id}.wav", build_library()[id])
    write_wav("clip.wav", cut_excerpt(build_library()["low/1"], 5, 3))

    def run_command(*arguments, status=0):
        result = CliRunner().invoke(
            main, [*arguments, request.param, location], catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return (
            [json.loads(line) for line in result.stdout.splitlines()]
            if "--json" in arguments
            else result
        )

    return run_command


def write_wav(name, samples):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(sounds.encode_wav(samples))


def get_statuses(lines):
    return {os.path.relpath(line["id"], "audio"): line["status"] for line in lines}


def test_add_skips_unchanged_files_and_continues_after_errors(earmark):
    Path("audio/bad.wav").write_text("not audio")
    Path("audio/cover.JPG").write_text("")
    Path("audio/loop").symlink_to(".")
    Path("audio/broken.wav").symlink_to("nowhere")
    os.mkfifo("audio/pipe.wav")
    other_files = dict.fromkeys(["bad.wav", "broken.wav", "pipe.wav"], "failed") | {
        "cover.JPG": "skipped"
    }
    valid_files = dict.fromkeys(["low/0.wav", "low/1.wav", "music/0.wav"], "added")
    assert (
        get_statuses(earmark("add", "audio", "--label", "a=b=c", "--json", status=1))
        == valid_files | other_files
    )
    write_wav("audio/low/0.wav", build_library()["high/0"][:8000])
    repeated_lines = earmark("add", "audio/music/../low", "./audio/low/1.wav", "--json")
    assert get_statuses(repeated_lines) == {"low/0.wav": "added", "low/1.wav": "unchanged"}
    first, *others = earmark("list", "--json")
    assert (first["id"], len(others)) == (str(Path("audio/low/0.wav").absolute()), 2)
    assert (first["duration_seconds"], first["labels"]) == (1, {"a": "b=c"})


def test_search_prints_one_line_per_clip(earmark):
    earmark("add", "audio")
    write_wav("absent.wav", sounds.synthesise_voice(77, 3))
    result, missing, absent = earmark(
        "search", "./clip.wav", "missing.wav", "absent.wav", "--json", status=1
    )
    (match,) = result["matches"]
    assert list(match) == [
        "id", "start_seconds", "end_seconds", "query_start_seconds", "query_end_seconds",
        "confidence", "histogram_similarity", "kl_distance",
    ]  # fmt: skip
    assert (result["query"], match["id"]) == ("./clip.wav", str(Path("audio/low/1.wav").absolute()))
    assert "No such file" in missing["error"]
    assert absent == {"query": "absent.wav", "matches": [], "truncated": False}
    table = earmark("search", "clip.wav", "absent.wav", "--method", "two-stage").stdout
    assert "low/1.wav" in table and "5.00" in table and "(no match)" in table


def test_similar_cluster_stats_and_delete_commands(earmark):
    earmark("add", "audio")
    (line,) = earmark("similar", "--id", "audio/low/0.wav", "--top-k", "1", "--json")
    assert [Path(neighbour["id"]).name for neighbour in line["neighbours"]] == ["1.wav"]
    assert "music/0.wav" in earmark("similar", "clip.wav").stdout
    (line,) = earmark("cluster", "--features", "wavelet", "--json")
    assert [len(cluster["members"]) for cluster in line["clusters"]] == [2, 1]
    assert "singletons" in earmark("cluster").stdout
    deleted = earmark("delete", "nothing", "audio/low/0.wav", "--json", status=1)
    assert [line["status"] for line in deleted] == ["failed", "deleted"]
    assert earmark("stats", "--json")[0]["recordings"] == 2
    assert "top_k" in earmark("search", "clip.wav", "--top-k", "0", status=1).stderr


def test_cluster_exports_and_plots_segments(earmark):
    write_wav(
        "=my show%.wav",
        np.concatenate([build_library()[id] for id in ("low/0", "music/0", "low/1")]),
    )
    earmark("add", "audio", "=my show%.wav")
    outputs = "--csv", "out.csv", "--rttm", "out.rttm", "--plot", "out.png"
    (line,) = earmark(
        "cluster", "=my show%.wav", "audio/music/0.wav", "--segments", *outputs, "--json"
    )
    assert [cluster["size"] for cluster in line["clusters"]] == [2, 2]
    assert list(line["clusters"][0]["members"][0]) == ["id", "start_seconds", "end_seconds"]
    with Path("out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == ["male speech", "music", "male speech", "music"]
    assert [float(row["start_seconds"]) for row in rows] == pytest.approx([0, 20, 40, 0], abs=1.1)
    fields = [line.split() for line in Path("out.rttm").read_text().splitlines()]
    assert [len(row) for row in fields] == [10] * 4 and fields[0][1].endswith("/=my%20show%25.wav")
    assert sum(float(row[4]) for row in fields) == pytest.approx(80)
    assert image.imread("out.png").shape[0] == 900
    assert "can't write" in earmark("cluster", "--csv", "nowhere/out.csv", status=1).stderr


def test_csv_escapes_formula_in_id(index, tmp_path):
    index.add(build_library()["low/0"], id="=1+1", sample_rate=8000)
    CliRunner().invoke(
        main, ["cluster", "--index", str(index.path), "--csv", str(tmp_path / "out.csv")]
    )
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == "'=1+1,0.000,20.000,1,singletons,"


def test_unusual_file_names_are_escaped(earmark):
    names = [os.fsdecode(b"odd/latin1_\xe9.wav"), "odd/\x1b[31m$x_$ 通話.wav"]
    for name in names:
        write_wav(name, build_library()["music/1"])
    earmark("add", "odd")
    table = earmark("list").stdout
    assert "latin1_\\xe9.wav" in table and "\\x1b[31m$x_$ 通話" in table
    assert len(earmark("search", names[0], "--json")[0]["matches"]) == 2
    earmark("search", names[1], "--plot", "odd.png")
    earmark("delete", *names)


def test_search_plot_handles_missing_source(earmark):
    def measure_lower_half_darkness():
        earmark("search", "clip.wav", "--plot", "out.png")
        picture = image.imread("out.png")[..., :3]
        return 1 - picture[len(picture) // 2 :].mean()

    earmark("add", "audio")
    assert measure_lower_half_darkness() > 0.3
    Path("audio/low/1.wav").unlink()
    assert measure_lower_half_darkness() < 0.1


def test_list_and_dry_run_do_not_create_missing_index(tmp_path):
    result = CliRunner().invoke(main, ["list", "--index", str(tmp_path / "typo")])
    assert result.exit_code == 1 and "no index" in result.stderr
    write_wav(tmp_path / "a.wav", build_library()["low/0"])
    arguments = ["add", str(tmp_path), "--dry-run", "--index", str(tmp_path / "typo")]
    assert "would be added" in CliRunner().invoke(main, arguments).stdout
    assert not (tmp_path / "typo").exists()


def test_packages_import_no_unneeded_libraries():
    def list_imported_modules(module):
        code = f"import sys, {module}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    assert not list_imported_modules("earmark.clients.cli") & {
        "torch",
        "numpy",
        "earmark.index",
        "grpc",
    }
    assert not list_imported_modules("earmark.clients.asynchronous") & {
        "torch",
        "numpy",
        "earmark.index",
    }
    assert not list_imported_modules("earmark.index.embedded") & {
        "grpc",
        "torchaudio",
        "av",
        "pywt",
    }
    assert "numba" not in list_imported_modules("earmark.index.ingest.worker")


def test_add_skips_index_files_and_rejects_empty_path(tmp_path):
    write_wav(tmp_path / "a.wav", build_library()["low/0"])
    result = CliRunner().invoke(main, ["add", str(tmp_path), "--index", str(tmp_path), "--json"])
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["id"] for line in lines if line["status"] != "skipped"] == [
        str(tmp_path / "a.wav")
    ]
    for arguments in ["add", "", "--index", str(tmp_path)], ["stats", "--index", ""]:
        assert "the path is empty" in CliRunner().invoke(main, arguments).stderr


def test_update_and_filters_use_labels_and_times(earmark):
    Path("list.csv").write_text(
        "path,id,team\naudio/low/0.wav,=a,x\naudio/low/1.wav,b,y\nno.wav,c,"
    )
    earmark("add", "--manifest", "list.csv", "--collection", "calls", status=1)
    Path("list.csv").write_text("path,id,team\naudio/low/0.wav,=a,y\naudio/music/0.wav,b,y")
    lines = earmark("add", "--manifest", "list.csv", "--collection", "calls", "--json")
    assert [(line["id"], line["status"]) for line in lines] == [("=a", "updated"), ("b", "added")]
    earmark("update", "b", "--recorded-at", "2026-01-01T00:00Z", "--collection", "calls")
    assert len(earmark("list", "--label", "team=y", "--collection", "calls", "--json")) == 2
    assert "no zone" in earmark("list", "--since", "2026-01-01", status=2).stderr
    for unsafe_arguments in [], ["--prefix", ""], ["--label", "team=y", "--prefix", ""]:
        earmark("delete", *unsafe_arguments, "--collection", "calls", status=2)
    until = "--until", "2027-01-01T00:00Z"
    assert earmark("delete", *until, "--collection", "calls", "--json") == [{"deleted": 1}]
    assert [line["recordings"] for line in earmark("collections", "list", "--json")] == [1, 0]
    assert "force" in earmark("collections", "delete", "calls", status=1).stderr


def test_delete_resolves_relative_prefix(earmark):
    earmark("add", "audio", "clip.wav")
    assert "'./cl'" in earmark("delete", "--prefix", "cl", status=1).stderr
    assert "nothing was deleted" in earmark("delete", "--prefix", "audio/lo/").stderr
    for selection in ["--prefix", "audio/low/"], ["audio/low/0.wav", "audio/low/1.wav"]:
        lines = earmark("delete", *selection, "--dry-run", "--json")
        assert get_statuses(lines) == dict.fromkeys(["low/0.wav", "low/1.wav"], "would be deleted")
    assert earmark("delete", "--prefix", "audio/low/", "--json") == [{"deleted": 2}]
    assert earmark("delete", "--prefix", "./cl", "--json") == [{"deleted": 1}]
    assert len(earmark("list", "--prefix", ".", "--json")) == 1


def test_replace_file_keeps_previous_content_on_failure(tmp_path):
    target, link = tmp_path / "report.csv", tmp_path / "link.csv"
    target.write_text("previous")
    target.chmod(0o600)
    link.symlink_to(target)
    os.chown(target, owner := os.getuid() or 4321, -1)
    with pytest.raises(InvalidInputError, match="No space"), replace_file(link) as temporary:
        temporary.write_text("partial")
        raise OSError(28, "No space left on device")
    assert (target.read_text(), len([*tmp_path.iterdir()])) == ("previous", 2)
    with replace_file(link) as temporary:
        temporary.write_text("new")
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)
    assert link.is_symlink() and target.stat().st_uid == owner


def test_search_exports_matches_from_unchanged_sources(earmark):
    Path("list.csv").write_text("path,id\naudio/low/1.wav,../../=a b")
    earmark("add", "--manifest", "list.csv")
    earmark("search", "clip.wav", "--export-clips", "clips")
    (path,) = Path("clips").iterdir()
    samples, rate = soundfile.read(path)
    assert path.name.startswith("_a_b_") and len(samples) / rate == pytest.approx(7, abs=0.2)
    expected = cut_excerpt(build_library()["low/1"], 3, 7)
    assert np.correlate(samples[:: rate // 8000], expected[800:-2400]).max() == pytest.approx(
        expected[800:-2400] @ expected[800:-2400], rel=0.1
    )
    write_wav("audio/low/1.wav", build_library()["low/0"])
    assert "has changed" in earmark("search", "clip.wav", "--export-clips", "new", status=1).stderr
    assert not [*Path("new").iterdir()]
