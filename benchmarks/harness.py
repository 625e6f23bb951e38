"""Runs each contender in a separate process, and interleaves their timed rounds."""

import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

# A contender sets itself up, then does one round of work for each value that it yields: a number
# of images, to be divided by the round's time, or a dictionary of metrics with "rate" or "seconds" among them.
Contender = Callable[[], Iterator[Any]]


# PyTorch takes a few steps to reach its rate. These rounds are not timed, so all contenders run them concurrently.
WARM_UP_ROUNDS = 2


@dataclass
class Case:
    """One comparison. The first contender is keras_resnet, and `flops` is the operation count per image.

    If `is_sequential`, each contender warms itself up and runs all its rounds before the next one starts.
    """

    title: str
    contenders: dict[str, Contender]
    flops: float | None = None
    is_end_to_end: bool = False
    is_sequential: bool = False
    unit: str = "Images/s"
    max_rounds: dict[str, int] = field(default_factory=dict)


def repeat_call(call: Callable[[], Any], image_count: int = 1, seconds: float = 0.5) -> Iterator[int]:
    """Repeats `call` for `seconds` in each round, and yields the number of images processed."""
    while True:
        call_count, deadline = 0, time.perf_counter() + seconds
        while call_count < 2 or time.perf_counter() < deadline:
            call()
            call_count += 1
        yield call_count * image_count


def _run_contender(contender: Contender, pipe: Any) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    rounds = contender()
    while pipe.recv():
        start = time.perf_counter()
        result = next(rounds)
        pipe.send(result if isinstance(result, dict) else {"rate": result / (time.perf_counter() - start)})
    peaks = (
        resource.getrusage(usage_target).ru_maxrss
        for usage_target in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    pipe.send(max(peaks) / 1024)
    rounds.close()


def measure_case(case: Case, rounds: int) -> dict[str, tuple[list[dict[str, float]], float]]:
    """Returns the metrics of each contender's rounds, and its peak memory in MB."""
    if case.is_sequential and len(case.contenders) > 1:
        cases = {name: replace(case, contenders={name: case.contenders[name]}) for name in case.contenders}
        return {name: measure_case(single_case, rounds)[name] for name, single_case in cases.items()}
    context, pipes = multiprocessing.get_context("spawn"), {}
    results: dict[str, list[dict[str, float]]] = {name: [] for name in case.contenders}
    try:
        for name, contender in case.contenders.items():
            pipes[name], child_pipe = context.Pipe()
            context.Process(target=_run_contender, args=(contender, child_pipe)).start()
            child_pipe.close()
        for _ in range(0 if case.is_end_to_end or case.is_sequential else WARM_UP_ROUNDS):
            for pipe in pipes.values():
                pipe.send(True)
            for pipe in pipes.values():
                pipe.recv()
        for round_index in range(rounds):
            for name, pipe in pipes.items():
                if round_index < case.max_rounds.get(name, rounds):
                    pipe.send(True)
                    results[name].append(pipe.recv())
        for pipe in pipes.values():
            pipe.send(False)
        return {name: (results[name], pipe.recv()) for name, pipe in pipes.items()}
    finally:
        for process in multiprocessing.active_children():
            process.join(3)
            process.kill()


def _format_number(value: float) -> str:
    return f"{value:.4g}" if value < 9999 else f"{value:.0f}"


def format_table(
    case: Case, measurements: dict[str, tuple[list[dict[str, float]], float]], peak_flops: float
) -> str:
    key, unit = ("seconds", "Seconds") if case.is_end_to_end else ("rate", case.unit)
    medians = {name: statistics.median(row[key] for row in rows) for name, (rows, _) in measurements.items()}
    first_median = next(iter(medians.values()))
    lines = [f"| {case.title} | {unit} (range) | First row's speed-up | Peak MB | |", "|---|--:|--:|--:|---|"]
    for name, (rows, memory) in measurements.items():
        values, median = [row[key] for row in rows], medians[name]
        notes = [
            f"{metric} {', '.join(_format_number(row[metric]) for row in rows)}"
            for metric in rows[0]
            if metric != key
        ]
        notes += [f"{median * case.flops / peak_flops:.0%} of the limit"] if case.flops else []
        ratio = median / first_median if case.is_end_to_end else first_median / median
        value_range = f" ({min(values):,.1f}-{max(values):,.1f})" if len(values) > 1 else ""
        lines.append(
            f"| {name} | {median:,.1f}{value_range} | {ratio:.2f}x | {memory:,.0f} | {'; '.join(notes)} |"
        )
    return "\n".join(lines)
