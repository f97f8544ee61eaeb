"""Runs the training stages in order, and caches the tensors that each returns."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from earmark.index.model import architecture
from earmark.index.model.weights import Model, Settings
from training import (
    audio_class,
    centroids,
    embedding,
    filter_banks,
    labels,
    recordings,
    repeats,
    thresholds,
    trials,
    verifier,
)
from training.config import Config
from training.optimise import Weights


class Trainer:
    """Starts from `model`. Each stage adds tensors, which the later stages use."""

    def __init__(self, work_directory: Path, seed: int, config: Config, model: Model) -> None:
        self._directory, self._seed, self._config = work_directory, seed, config
        self._settings, self._tensors = model.settings, dict(model.tensors)

    def get_model(self) -> Model:
        """Return the model as trained so far, in float32."""
        return Model(
            self._settings, {name: tensor.float() for name, tensor in self._tensors.items()}
        )

    def to_bytes(self) -> bytes:
        """Serialise the model, with each tensor in the precision that its stage chose."""
        return Model(self._settings, self._tensors).to_bytes()

    def train_features(self, device: torch.device) -> None:
        """Train what the stored features depend on, and fit the two-stage method's thresholds."""
        directory, seed, config = self._directory, self._seed, self._config
        self._add_stage(
            "embedding",
            lambda: embedding.train_embedding(
                self._load_recordings(held_out=False),
                device,
                config,
                directory / "embedding.checkpoint",
                seed,
            ),
        )
        self._add_stage(
            "audio_class",
            lambda: audio_class.train_audio_classifier(
                directory,
                examples=config.audio_class_example_count,
                steps=config.audio_class_steps,
                seed=seed,
            ),
        )
        self._add_stage(
            "edges",
            lambda: {
                "zcr.edges": thresholds.fit_edges(
                    self._load_recordings(held_out=True), self.get_model()
                )
            },
        )
        self._add_stage(
            "two_stage",
            lambda: thresholds.fit_two_stage(
                self._load_recordings(held_out=True), self.get_model(), config, seed
            ),
        )

    def train_matcher(self) -> Weights:
        """Fit and return every tensor that depends on the embedding network."""
        seed, config = self._seed, self._config

        def train_repeats() -> Weights:
            rows = np.concatenate(self._map_trials(repeats.collect_pairs, held_out=False))
            return repeats.train_repeats(
                torch.from_numpy(rows), steps=config.repeats_steps, seed=seed
            )

        stages: dict[str, Callable[[], Weights]] = {
            "centroids": lambda: centroids.fit_centroids(
                self._load_recordings(held_out=False), self.get_model(), seed
            ),
            "verifier": lambda: verifier.train_verifier(
                self.collect_examples(held_out=False), steps=config.verifier_steps, seed=seed
            ),
            "confidence": lambda: {
                "confidence": verifier.fit_confidence(
                    self.collect_examples(held_out=True), self._tensors
                )
            },
            "repeats": train_repeats,
        }
        return {
            name: value
            for stage in stages.items()
            for name, value in self._add_stage(*stage).items()
        }

    def collect_examples(self, *, held_out: bool) -> labels.Examples:
        """Return the verifier's labelled paths, of the held-out or the training trials."""

        def collect_columns() -> Weights:
            parts = self._map_trials(labels.collect_examples, held_out=held_out)
            columns = (
                torch.from_numpy(np.concatenate(field)) for field in zip(*parts, strict=True)
            )
            return dict(zip(labels.Examples._fields, columns, strict=True))

        fields = self._run_stage("held_out_examples" if held_out else "examples", collect_columns)
        return labels.Examples(*(field.numpy() for field in fields.values()))

    def _map_trials[Result](
        self, function: Callable[[trials.Trial, Model], Result], *, held_out: bool
    ) -> list[Result]:
        config = self._config
        results = trials.map_trials(
            function,
            self._directory,
            self.get_model(),
            count=config.held_out_trial_count if held_out else config.training_trial_count,
            held_out=held_out,
            seed=self._seed,
            config=config.trial,
        )
        return list(results)

    def _load_recordings(self, *, held_out: bool) -> list[recordings.Recording]:
        return recordings.load_split(self._directory, held_out=held_out)

    def _add_stage(self, name: str, compute: Callable[[], Weights]) -> Weights:
        self._tensors |= (weights := self._run_stage(name, compute))
        return weights

    def _run_stage(self, name: str, compute: Callable[[], Weights]) -> Weights:
        path = self._directory / f"format_{self._settings.architecture}_{name}.pt"
        if not path.exists():
            start_time = time.monotonic()
            tensors = compute()
            if nan_names := [key for key, tensor in tensors.items() if tensor.isnan().any()]:
                raise ValueError(f"stage {path.stem} returned NaN in {', '.join(nan_names)}")
            torch.save(tensors, partial_path := path.with_suffix(".partial"))
            partial_path.replace(path)
            print(f"{path.stem}: {time.monotonic() - start_time:.0f} s", flush=True)
        weights: Weights = torch.load(path, weights_only=True)
        return weights


def create_untrained_model() -> Model:
    """Return a model with its filter banks, and zeros for every learned tensor."""
    settings = Settings()
    tensors = {
        name: torch.zeros(shape)
        for name, shape in architecture.get_shapes(settings.architecture).items()
    }
    return Model(settings, tensors | filter_banks.compute_fixed_tensors())
