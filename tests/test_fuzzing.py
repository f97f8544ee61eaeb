"""A short, seeded run of `benchmarks.fuzz_parsers`."""

import pytest

from benchmarks.fuzz_parsers import run_case


@pytest.mark.parametrize(("target", "input_count"), [("audio", 300), ("manifest", 1500)])
def test_parser_raises_only_invalid_input_error(tmp_path, target, input_count):
    accepted_count = sum(run_case(target, seed, tmp_path) for seed in range(input_count))
    assert input_count / 10 < accepted_count < input_count
