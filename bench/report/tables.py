"""A run as Markdown."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from bench.report import figures
from bench.report.results import (
    AT_THE_LIMIT,
    NOISE,
    Match,
    Run,
    grouped,
    matches,
    mean_speedup,
    races,
    series,
    speedups,
)

_MEASURABLE_BYTES = 4 << 20  # Below this, whole pages blur a ratio of two peaks.


def text(words: str) -> str:
    """`words` as nothing but text: no markup, HTML, link or new table cell."""
    return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(words.split()))


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are words and the rest figures. Columns with nothing in them are left out."""
    columns = [
        [text(title), "---" if index < labels else "--:", *map(text, cells)]
        for index, (title, *cells) in enumerate(zip(header, *rows, strict=True))
        if any(cells)
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def markdown(run: Run, heading: str, chart: str | None) -> str:
    found = matches(run.timings)
    blocks = [f"## {text(heading)}", f"![Speed-ups over the peers]({chart})" if chart else "", *_machine(run)]
    blocks += _section("Geometric means", _means(run, found))
    blocks += _section("Where we lose", _losses(found))
    for members in grouped(found, lambda match: match.ours.set).values():
        tables = [block for shared in series(members) for block in _comparison(run, shared)]
        blocks += _section(members[0].ours.title or members[0].ours.set, tables)
    blocks += _section("Growth with the batch", _growth(run))
    blocks += _section("Kernels taken on the GPU", _kernels(run))
    return "\n\n".join(filter(None, blocks))


def _section(title: str, blocks: Iterable[str]) -> list[str]:
    body = list(filter(None, blocks))
    return [f"### {text(title)}", *body] if body else []


def _machine(run: Run) -> Iterator[str]:
    facts = dict(run.facts)
    if run.fma_limit:
        facts["FMA limit, float32"] = f"{run.fma_limit / 1e9:.0f} GFLOP/s"
    yield table(
        ["Measured on", ""], [(name[:1].upper() + name[1:], value) for name, value in facts.items()], 2
    )
    yield table(["Stage", "Outcome"], run.stages.items(), 2)
    for lead, entries in (
        ("These failed, and are in no table or mean", run.failed),
        ("Skipped because", run.skipped),
    ):
        if entries:
            yield f"{lead}:"
            yield "\n".join(f"- {text(entry)}" for entry in entries)


def _means(run: Run, found: Sequence[Match]) -> Iterator[str]:
    rows = []
    for shared in series(match for match in found if match.contested):
        ours, league, _ = shared[0]
        rest = [match for match in shared if (run.share_of_limit(match.ours) or 0) < AT_THE_LIMIT]
        bound = len(shared) - len(rest)
        extremes = (figures.ratio(pick(speedups(shared))) for pick in (min, max))
        rows.append(
            [
                *(
                    ours.title or ours.set,
                    ours.setting,
                    f"{ours.contender} against {league}",
                    str(len(shared)),
                ),
                *(figures.ratio(mean_speedup(shared)), *extremes),
                *((str(bound), figures.ratio(mean_speedup(rest))) if bound else ("", "")),
            ]
        )
    header = (
        "Set",
        "Setting",
        "Comparison",
        "Cases",
        "Mean",
        "Worst",
        "Best",
        "At the limit",
        "Mean of the rest",
    )
    yield table(header, rows, 3)
    if any(row[-2] for row in rows):
        yield f"A case is at the limit when we reach {AT_THE_LIMIT:.0%} of the FMA limit in it."


def _losses(found: Sequence[Match]) -> Iterator[str]:
    contested = [(match.speedup, match) for match in found if match.speedup and match.contested]
    rows = [
        [
            *(match.ours.case, match.ours.setting, match.ours.contender, match.best.contender),
            figures.ratio(speedup) + " (within noise)" * (speedup * (1 + NOISE) >= 1),
        ]
        for speedup, match in sorted(contested, key=lambda pair: pair[0])
        if speedup < 1 and match.best
    ]
    if contested:
        yield f"A peer is faster in {len(rows)} of {len(contested)} comparisons."
    yield table(["Case", "Setting", "Ours", "Faster peer", "Speed-up"], rows, 4)


def _comparison(run: Run, shared: Sequence[Match]) -> Iterator[str]:
    ours, league, _ = shared[0]
    shows_cost = shared[0].shows_cost
    names = list(dict.fromkeys(other.contender for match in shared for other in match.others))
    header = [
        "Case",
        *(f"{name}, ms" for name in (ours.contender, *names)),
        "Cost" if shows_cost else "Speed-up",
    ]
    header += ["Our throughput", "Share of the limit", "Our peak, MiB", "Their peak, MiB"]
    rows = []
    for match in shared:
        seconds = {other.contender: other.seconds for other in match.others}
        rows.append(
            [
                match.ours.case,
                *map(figures.milliseconds, (match.ours.seconds, *map(seconds.get, names))),
                (figures.cost if shows_cost else figures.ratio)(match.speedup),
                figures.throughput(match.ours),
                figures.share(run.share_of_limit(match.ours)),
                figures.mebibytes(match.ours.peak_bytes),
                figures.mebibytes(match.best.peak_bytes if match.best else None),
            ]
        )
    comparison = f"{ours.contender} against {league}" if league else f"{ours.contender} alone"
    yield f"**{text(comparison)}**: {text(ours.setting)}"
    yield table(header, rows)


def _growth(run: Run) -> Iterator[str]:
    """Compares training cases that differ only in their batch, which sets weights and their gradients aside."""
    trained = [race for race in races(run.timings) if race[0].mode == "train" and race[0].series]
    rows = []
    for sizes in grouped(trained, lambda race: (race[0].set, race[0].series, race[0].setting)).values():
        for few, many in pairwise(sorted(sizes, key=lambda race: race[0].batch)):
            small, large = few[0].batch, many[0].batch
            before = {timing.contender: timing for timing in few}
            for after in many:
                first = before.get(after.contender)
                if not first or small == large or after.role not in ("ours", "peer"):
                    continue
                if first.peak_bytes and after.peak_bytes and after.peak_bytes > _MEASURABLE_BYTES:
                    activations = max(0, after.peak_bytes - first.peak_bytes) * large / (large - small)
                    growth = large / small, after.seconds / first.seconds, after.peak_bytes / first.peak_bytes
                    labels = after.case, after.setting, after.contender
                    rows.append([*labels, *map(figures.ratio, growth), figures.mebibytes(activations)])
    if rows:
        yield (
            "Each case beside the same one at the next smaller batch. Activations are the part of the peak that grows"
            " with the batch, which leaves out weights, their gradients and their spectra."
        )
    yield table(["Case", "Setting", "Contender", "Batch", "Time", "Peak", "Activations, MiB"], rows, 3)


def _kernels(run: Run) -> Iterator[str]:
    rows = [
        [ours.case, ours.setting, ours.kernel, f"{ours.first_call:.2f}"]
        for ours, *_ in races(run.timings)
        if ours.kernel
    ]
    yield table(["Case", "Setting", "What fastpose.explain says", "Set-up and first call, s"], rows, 3)
