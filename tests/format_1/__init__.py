"""Two small indexes of format 1, and the answers that every later release must get from them.

`index` is a single directory. `sharded` has two shards, whose logs hold adds, deletes and an update
that are not yet in their catalogues. Commit 05d6a41 wrote `sharded`. Never regenerate either:
they stand for users' existing indexes, and `SHA256SUMS` detects any change.
"""

import dataclasses
from datetime import datetime

from examples import sounds

VOICE, OTHER, MUSIC = (
    sounds.synthesise_voice(300, 8),
    sounds.synthesise_voice(301, 8, pitch=220),
    sounds.synthesise_music(300, 8),
)


def collect_answers(index):
    """Return everything that the index says, as one flat mapping."""
    calls, clip = index.collection("calls"), sounds.add_noise(OTHER[9000:33000], 25)
    said = {
        "collections": index.list_collections(),
        "recordings": [*index.list(), *calls.list()],
        "auto": calls.search(clip, sample_rate=8000).matches,
        "two-stage": calls.search(clip, sample_rate=8000, method="two-stage").matches,
        "similar": calls.similar(clip, sample_rate=8000).neighbours,
        "clusters": [cluster.segments for cluster in index.cluster().clusters],
    }
    return dict(_leaves("", said))


def _leaves(path, value):
    if dataclasses.is_dataclass(value):
        value = {name: item for name, item in vars(value).items() if item is not None}
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{path}/{key}", item)
    elif isinstance(value, datetime):
        yield path, value.isoformat(timespec="seconds")
    else:
        yield path, value
