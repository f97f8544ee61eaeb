"""Starts a server, indexes an archive through it, then searches and clusters.

python -m examples.demo [DIRECTORY]    without a directory, the archive is synthesised

It writes to build/demo, and replaces the index that an earlier run left there.
"""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from earmark.api import Audio
from earmark.clients import Client
from earmark.index.audio.decode import Decoder
from examples import sounds

EARMARK = str(Path(sys.executable).with_name("earmark"))
OUTPUT_DIRECTORY = Path("build/demo").absolute()
NOISY_CLIP, ABSENT_CLIP = OUTPUT_DIRECTORY / "noisy.wav", OUTPUT_DIRECTORY / "absent.wav"


def run_earmark(*arguments: str | Path) -> None:
    """Print a command line, and run it."""
    print(f"\n$ earmark {shlex.join(map(str, arguments))}", flush=True)
    subprocess.run([EARMARK, *arguments], check=arguments[0] != "add")  # `add` may skip bad files.


def synthesise_archive(directory: Path) -> Path:
    """Write twelve WAV files to `directory`, and return it."""
    directory.mkdir(exist_ok=True)
    for seed in range(4):
        recordings = {
            "low_voice": sounds.synthesise_voice(seed, 20, pitch=105),
            "high_voice": sounds.synthesise_voice(10 + seed, 20, pitch=230),
            "music": sounds.synthesise_music(seed, 20),
        }
        for name, samples in recordings.items():
            (directory / f"{name}_{seed}.wav").write_bytes(sounds.encode_wav(samples))
    return directory


def cut_clips(address: str) -> None:
    """Write a noisy clip of the longest recording, and one that the archive doesn't hold."""
    with Client(address) as client:
        longest = max(client.list(), key=lambda recording: recording.duration_seconds, default=None)
    if longest is None:
        sys.exit("There is no audio in that directory.")
    start_seconds = int(min(longest.duration_seconds / 3, 60))
    chunks, decoder = [], Decoder(Audio(Path(longest.id), longest.id), sounds.RATE)
    for chunk in decoder:
        chunks.append(chunk)
        if decoder.sample_count > (start_seconds + 4) * sounds.RATE:
            break
    clip = np.concatenate(chunks)[start_seconds * sounds.RATE :][: 4 * sounds.RATE]
    NOISY_CLIP.write_bytes(sounds.encode_wav(sounds.add_noise(clip, 20)))
    ABSENT_CLIP.write_bytes(sounds.encode_wav(sounds.synthesise_voice(99, 4)))
    print(
        f"\nnoisy.wav is {longest.id} from {start_seconds} s, with noise. absent.wav is in no file."
    )


def run_commands(address: str, archive: Path) -> None:
    """Add `archive` to the server at `address`, and run each type of query."""
    server_flags = "--server", address
    run_earmark("add", archive, *server_flags)
    cut_clips(address)
    run_earmark("search", NOISY_CLIP, ABSENT_CLIP, *server_flags)
    run_earmark("search", NOISY_CLIP, "--method", "two-stage", *server_flags)
    run_earmark("similar", NOISY_CLIP, "--top-k", "3", *server_flags)
    run_earmark("cluster", *server_flags)


def main() -> None:
    """Run the demo against a new index, and print how to open the page on it."""
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    if (index := OUTPUT_DIRECTORY / "index").exists():
        shutil.rmtree(index)
    if sys.argv[1:]:
        archive = Path(sys.argv[1]).expanduser().absolute()
    else:
        archive = synthesise_archive(OUTPUT_DIRECTORY / "archive")
    command = [EARMARK, "serve", "--index", str(index)]
    with subprocess.Popen([*command, "--port", "0", "--json"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            status = json.loads(server.stdout.readline())
            print(f"The server is at {status['address']}, on {status['device']}.")
            run_commands(status["address"], archive)
        finally:
            server.terminate()
    audio_root = archive if archive.is_dir() else archive.parent
    command += ["--http-port", "8080", "--audio-root", str(audio_root)]
    print(f"\nTo search this index in a browser, run:\n\n  {shlex.join(command)}\n")
    print(f"Then open http://127.0.0.1:8080 and drop {NOISY_CLIP} on the page.")


if __name__ == "__main__":
    main()
