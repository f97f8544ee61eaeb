"""The size of each training stage: for the shipped model, and for a test of the pipeline."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

REPOSITORY = Path(__file__).parent.parent
# The model file of the release that wrote format 1.
FORMAT_1_MODEL = REPOSITORY / "tests/format_1/sharded/model.npz"
# The audio class of silence, noise, hum and tones, which must match nothing.
STATIONARY = "stationary"


class Schedule(NamedTuple):
    """The embedding network's optimisation on one type of device."""

    steps: int
    group_count: int  # Groups of excerpts in a batch.
    uses_per_batch: int  # On a CPU, generating a batch takes longer than a step on it.


class SyntheticAudio(NamedTuple):
    """A number of synthesised recordings of one audio class."""

    audio_class: str
    recording_count: int
    seconds: float  # Of each recording.


@dataclass(frozen=True)
class TrialConfig:
    """The queries of a trial, and the entries that its library has beside the training audio."""

    query_count: int = 3000
    synthetic_count: int = 5  # Of each audio class.
    synthetic_seconds: float = 50
    advert_count: int = 20
    show_count: int = 50
    stationary_count: int = 16
    # The fraction of the queries that is cut from each class of entry.
    class_fractions: Mapping[str, float] = dataclasses.field(
        default_factory=lambda: {
            "speech": 0.36,
            "music": 0.49,
            "effects": 0.03,
            "advert": 0.04,
            STATIONARY: 0.02,
            "show": 0.06,
        }
    )


FULL_TRIAL_CONFIG = TrialConfig()


@dataclass(frozen=True)
class Config:
    """Steps and example counts of every stage. The defaults are those of the shipped model."""

    schedules: Mapping[str, Schedule] = dataclasses.field(
        default_factory=lambda: {"cpu": Schedule(5000, 12, 4), "cuda": Schedule(12_000, 128, 1)}
    )
    # The embedding network trains on these as well as on the recordings.
    synthetic_audio: tuple[SyntheticAudio, ...] = (
        SyntheticAudio("music", 240, 25),
        SyntheticAudio("effects", 60, 30),
        SyntheticAudio("speech", 30, 30),
        SyntheticAudio(STATIONARY, 1200, 4.6),
    )
    audio_class_example_count: int = 24_000
    audio_class_steps: int = 3000
    two_stage_library_count: int = 2
    two_stage_query_count: int = 700  # For each library.
    training_trial_count: int = 7
    held_out_trial_count: int = 3
    trial: TrialConfig = FULL_TRIAL_CONFIG
    verifier_steps: int = 3000
    repeats_steps: int = 1501

    def scale_counts(self, factor: float) -> Self:
        """Multiply the steps, the audio class examples and the number of trials by `factor`."""

        def scale_count(count: int) -> int:
            return max(1, round(count * factor))

        return dataclasses.replace(
            self,
            schedules={
                device_type: schedule._replace(steps=scale_count(schedule.steps))
                for device_type, schedule in self.schedules.items()
            },
            audio_class_example_count=scale_count(self.audio_class_example_count),
            audio_class_steps=scale_count(self.audio_class_steps),
            training_trial_count=scale_count(self.training_trial_count),
            held_out_trial_count=scale_count(self.held_out_trial_count),
            verifier_steps=scale_count(self.verifier_steps),
            repeats_steps=scale_count(self.repeats_steps),
        )


TINY = Config(
    schedules=dict.fromkeys(["cpu", "cuda"], Schedule(16, 3, 4)),
    synthetic_audio=(
        SyntheticAudio("music", 1, 25),
        SyntheticAudio("effects", 1, 25),
        SyntheticAudio("speech", 1, 25),
        SyntheticAudio(STATIONARY, 8, 4.6),
    ),
    audio_class_example_count=48,
    audio_class_steps=5,
    two_stage_library_count=1,
    two_stage_query_count=20,
    training_trial_count=1,
    held_out_trial_count=1,
    trial=TrialConfig(
        query_count=84,
        synthetic_count=1,
        synthetic_seconds=10,
        advert_count=1,
        show_count=4,
        stationary_count=1,
        # More of shows, or so few queries might give the repeats network no example.
        class_fractions={
            "speech": 0.3,
            "music": 0.3,
            "advert": 0.05,
            STATIONARY: 0.05,
            "show": 0.3,
        },
    ),
    verifier_steps=40,
    repeats_steps=10,
)
