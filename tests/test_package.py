"""The two wheels and the demo, as a new user meets them."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from earmark.api import __version__
from examples import sounds
from tests.conftest import build_library, cut_excerpt

ROOT = Path(__file__).parent.parent
# Source directory -> package name under `earmark`.
CLIENT_PACKAGES = {
    "api": "api",
    "clients": "clients",
    "index/audio": "index/audio",
    "proto/earmark/v1": "v1",
}
ALL_PACKAGES = CLIENT_PACKAGES | {"index": "index", "server": "server", "shards": "shards"}
LATEST_PYTHON = "3.15"


def run_command(*command, expected_status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == expected_status, result.stderr
    return result


def build_wheel(project_directory, output_directory):
    script = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    run_command(sys.executable, "-c", script, output_directory, cwd=project_directory)
    (wheel,) = output_directory.glob("*.whl")
    return wheel


def install_wheel(requirement, environment_directory):
    """Install into a new virtual environment, and return the path of its `earmark` command."""
    uv = Path(os.environ["UV"]).absolute()  # Set by `make test-install`.
    run_command(uv, "venv", "--no-project", "--python", LATEST_PYTHON, environment_directory)
    options = "--python", environment_directory, "--constraints", "requirements.lock"
    run_command(uv, "pip", "install", *options, requirement, cwd=ROOT)
    return environment_directory / "bin/earmark"


def list_expected_files(packages):
    return {
        f"earmark/{name}/{path.relative_to(ROOT / directory)}"
        for directory, name in packages.items()
        for path in (ROOT / directory).rglob("*.*")
        if path.name != "pyproject.toml"
        and "__pycache__" not in path.parts
        and ".egg-info" not in str(path.relative_to(ROOT))
    }


def list_wheel_files(path):
    with zipfile.ZipFile(path) as wheel:
        return {name for name in wheel.namelist() if ".dist-info/" not in name}


def check_demo(python, cwd):
    output = run_command(python, "-m", "examples.demo", cwd=cwd).stdout
    assert output.count("high_voice_0.wav  6.00") == 2
    assert "(no match)" in output and "3 clusters" in output


@pytest.fixture(scope="module")
def source_copy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    for name in ALL_PACKAGES:
        shutil.copytree(ROOT / name, directory / name, dirs_exist_ok=True)
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, directory)
    return directory


@pytest.fixture(scope="module")
def client_wheel(source_copy):
    return build_wheel(source_copy / "clients", source_copy / "dist/client")


@pytest.fixture(scope="module")
def full_wheel(source_copy, client_wheel):
    """Built after the client's wheel, whose intermediate files must not end up in it."""
    return build_wheel(source_copy, source_copy / "dist/full")


@pytest.fixture(scope="module")
def client_command(client_wheel, tmp_path_factory):
    return install_wheel(client_wheel, tmp_path_factory.mktemp("client"))


@pytest.fixture(scope="module")
def full_command(full_wheel, tmp_path_factory):
    environment_directory = tmp_path_factory.mktemp("full")
    yield install_wheel(f"{full_wheel}[plot,ray]", environment_directory)
    shutil.rmtree(environment_directory)  # It takes several GB, and pytest would retain it.


def test_full_wheel_contains_every_module_and_model(full_wheel):
    assert list_wheel_files(full_wheel) == list_expected_files(ALL_PACKAGES)
    with zipfile.ZipFile(full_wheel) as wheel:
        assert wheel.getinfo("earmark/index/model/model.npz").file_size < 3_000_000


def test_client_wheel_contains_only_client_packages(client_wheel):
    assert list_wheel_files(client_wheel) == list_expected_files(CLIENT_PACKAGES)


def test_full_distribution_declares_client_dependencies():
    full, client = (
        tomllib.loads((directory / "pyproject.toml").read_text())["project"]
        for directory in (ROOT, ROOT / "clients")
    )
    assert set(client["dependencies"]) < set(full["dependencies"])
    assert client["optional-dependencies"].items() <= full["optional-dependencies"].items()
    assert client["requires-python"] == full["requires-python"]
    assert client["scripts"] == full["scripts"]


def test_demo_serves_searches_and_clusters():
    check_demo(sys.executable, ROOT)


@pytest.mark.install
def test_installed_wheel_runs_demo_outside_checkout(full_command, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    check_demo(full_command.with_name("python"), tmp_path)


@pytest.mark.install
def test_ray_option_names_required_python_version(full_command, tmp_path):
    arguments = "serve", "--index", tmp_path / "index", "--ray", "local", "--shards", "1"
    error = run_command(full_command, *arguments, expected_status=1, timeout=120).stderr
    assert "`ray` extra on Python 3.14" in error and "Traceback" not in error


@pytest.mark.install
def test_client_environment_is_under_200_megabytes(client_command):
    files = (path for path in client_command.parent.parent.rglob("*") if path.is_file())
    assert sum(path.lstat().st_size for path in files) < 200_000_000


@pytest.mark.install
def test_installed_client_adds_searches_and_clusters(client_command, server, tmp_path):
    def call_server(*arguments):
        options = "--server", server.address, "--json"
        return json.loads(run_command(client_command, *arguments, *options, cwd=tmp_path).stdout)

    recording = tmp_path / "recording.wav"
    recording.write_bytes(sounds.encode_wav(build_library()["low/1"]))
    (tmp_path / "clip.wav").write_bytes(
        sounds.encode_wav(cut_excerpt(build_library()["low/1"], 5, 3))
    )
    assert call_server("add", recording)["status"] == "added"
    (match,) = call_server("search", "clip.wav")["matches"]
    assert (match["id"], match["start_seconds"]) == (str(recording), pytest.approx(5, abs=0.1))
    assert call_server("cluster")["clusters"][0]["members"] == [str(recording)]
    assert __version__ in run_command(client_command, "--version").stdout


@pytest.mark.install
@pytest.mark.parametrize(
    "arguments",
    [
        "serve --index a",
        "stats --index a",
        "add a.wav --index a --ray local",
        "backup b --index a",
        "merge a b --into c",
    ],
)
def test_installed_client_explains_missing_engine(client_command, tmp_path, arguments):
    error = run_command(client_command, *arguments.split(), expected_status=1, cwd=tmp_path).stderr
    assert "pip uninstall earmark-client" in error and "Traceback" not in error
