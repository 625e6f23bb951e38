"""Shortens the list of a dataset's problems for display."""

import collections
import re
from collections.abc import Sequence

# The lowercase words of a message identify its kind, since paths, numbers and quoted values do not match.
_WORD_PATTERN = re.compile(r"(?<!\S)[a-z]+(?!\S)")


def select_problems(problems: Sequence[str], max_count: int) -> list[str]:
    """Returns up to `max_count` of `problems`, in order. A frequent kind of message does not displace a rare one."""
    kind_counts: collections.Counter[tuple[str, ...]] = collections.Counter()
    occurrence_numbers = []
    for problem in problems:
        kind = tuple(_WORD_PATTERN.findall(problem))
        kind_counts[kind] += 1
        occurrence_numbers.append(kind_counts[kind])
    indices = sorted(range(len(problems)), key=occurrence_numbers.__getitem__)[:max_count]
    return [problems[index] for index in sorted(indices)]
