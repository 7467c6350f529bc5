"""What `pytest bench` prints at its end."""

from collections.abc import Iterator, Sequence

from bench.report import figures
from bench.report.results import Timing, matches, mean_speedup, races, series


def summary(timings: Sequence[Timing]) -> Iterator[str]:
    for race in races(timings):
        yield f"{race[0].case}: {race[0].setting}"
        for timing in race:
            verdicts = [
                f"{(figures.cost if match.shows_cost else figures.ratio)(match.speedup)} against {match.league}"
                for match in matches(race)
                if match.ours is timing and match.speedup
            ]
            memory = "" if timing.peak_bytes is None else f"{figures.mebibytes(timing.peak_bytes)} MiB"
            numbers = (
                f"{figures.milliseconds(timing.seconds):>8} ms {figures.throughput(timing):>22} {memory:>12}"
            )
            yield f"    {timing.contender:<26}{numbers}   {', '.join(verdicts)}".rstrip()
    yield ""
    for found in series(matches(timings)):
        ours, league, _ = found[0]
        if (mean := mean_speedup(found)) and len(found) > 1 and not found[0].shows_cost:
            comparison = f"{ours.set}, {ours.setting}: {ours.contender} against {league}"
            yield f"{comparison}: {figures.ratio(mean)}, the geometric mean of {len(found)}"
