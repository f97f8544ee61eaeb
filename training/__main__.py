"""Trains the model files. WORK_DIR caches each finished stage: delete its file to run it again."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from earmark.index.model.weights import FORMAT_1_MATCHER, Model
from earmark.index.runtime.device import select_device
from training import config, recordings
from training.trainer import Trainer, create_untrained_model


def main(command_line: Sequence[str] | None = None) -> None:
    """Train the model, and then the matcher for the embedding network of format 1."""
    arguments = _parse_arguments(command_line)
    work_directory, output_directory = arguments.work_directory, config.REPOSITORY / "index/model"
    if arguments.tiny:
        # A separate directory, so that a full run never resumes from these stages.
        output_directory = work_directory = work_directory / "tiny"
    output_directory = arguments.out or output_directory
    for directory in work_directory, output_directory:
        directory.mkdir(parents=True, exist_ok=True)
    if arguments.tiny:
        recordings.cache_synthetic_recordings(work_directory)
    scaled_config = (config.TINY if arguments.tiny else config.Config()).scale_counts(
        arguments.scale
    )

    trainer = Trainer(work_directory, arguments.seed, scaled_config, create_untrained_model())
    trainer.train_features(select_device(arguments.device))
    trainer.train_matcher()
    (output_directory / "model.npz").write_bytes(trainer.to_bytes())

    format_1_model = Model.from_bytes(config.FORMAT_1_MODEL.read_bytes())
    weights = Trainer(work_directory, arguments.seed, scaled_config, format_1_model).train_matcher()
    arrays = {name: weight.numpy() for name, weight in weights.items()}
    np.savez_compressed(output_directory / FORMAT_1_MATCHER, allow_pickle=False, **arrays)


def _parse_arguments(command_line: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m training", description=__doc__)
    parser.add_argument("work_directory", type=Path, metavar="WORK_DIR")
    parser.add_argument(
        "--out",
        type=Path,
        help="directory for the model files (default: index/model, or WORK_DIR/tiny with --tiny)",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto", help="device for the embedding network")
    parser.add_argument(
        "--scale", type=float, default=1, help="multiplies the steps and trials of each stage"
    )
    parser.add_argument(
        "--tiny",
        action="store_true",
        help="test the pipeline: run each stage briefly on synthesised audio, with no download",
    )
    return parser.parse_args(command_line)


if __name__ == "__main__":
    main()
