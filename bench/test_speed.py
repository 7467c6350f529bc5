"""One pytest-benchmark entry for each contender of each case."""

from itertools import cycle

import pytest

from bench.case import UnavailableError


class Replay:
    """The clock that pytest-benchmark reads. It runs tests one after another, so the contenders race beforehand, in
    alternation, and each test then plays its contender's rounds back."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now

    @classmethod
    def advance(cls, samples):
        cls.now += next(samples)


@pytest.mark.benchmark(timer=Replay.read)
def test_speed(benchmark, recording, entry):
    result = recording.result(entry, timed=benchmark.enabled)
    if isinstance(result.error, UnavailableError):
        pytest.skip(str(result.error))
    if result.error:
        raise result.error
    benchmark.group, benchmark.name, benchmark.fullname = entry.group, entry.contender.name, entry.id
    benchmark.param = benchmark.params = None
    benchmark.extra_info.update(entry.facts(result))
    samples = result.samples or [0.0]
    benchmark.pedantic(Replay.advance, args=(cycle(samples),), rounds=len(samples))
