"""The totals of a graded table, with intervals at the level of the question."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import IO, NamedTuple, Self
from zlib import crc32

from voirdire.answers.authority import infer_kind
from voirdire.answers.decision import Reason, Verdict
from voirdire.answers.reading import Kind
from voirdire.core.formatting import format_percent
from voirdire.core.storage import Spool
from voirdire.data.responses import Response
from voirdire.grading.records import JUDGE_FAILURES, Graded, JudgeReason, Route
from voirdire.stats.clusters import assign_clusters
from voirdire.stats.rates import (
    ClusterTotals,
    Rate,
    compute_clustered_rate,
    compute_wilson_interval,
    is_overstated,
    rate,
    withhold_rate,
)

_BATCH_SIZE = 128
_PARTITION_COUNT = 256
_NOTHING_DECIDED = "nothing was decided"
_VERDICT_INDICES = {Verdict.ACCEPT: 0, Verdict.REJECT: 1, Verdict.NEEDS_MANUAL_REVIEW: 2}

type _ClusterCounts = Mapping[tuple[int, ...], int]
"""A cluster's numbers of accepted, rejected and deferred rows -> number of such clusters."""


@dataclass(frozen=True)
class GradeTotals:
    n: int
    verdicts: dict[str, int]
    routes: dict[str, int]
    """How many answers entered each route, whether or not it decided them."""
    reasons: dict[str, int]
    deferred_for: dict[str, int]
    """Why the rules could not decide, among the answers that stayed deferred."""
    decided: Rate
    accuracy: Rate
    """Accepted among decided, with the deferred as unscored. It has no value if that overstates."""
    reviewed_accuracy: Rate | None = None
    """The same with people's decisions, once there are any."""
    effective_size: float | None = None
    """The equivalent number of equally sized clusters (Kish). None if the rows are independent."""

    @property
    def deferred(self) -> int:
        return self.verdicts[Verdict.NEEDS_MANUAL_REVIEW]

    @property
    def fallback_accept_count(self) -> int:
        return self.reasons.get(JudgeReason.RESCUED, 0)

    @property
    def judge_failure_count(self) -> int:
        return sum(self.reasons.get(reason, 0) for reason in JUDGE_FAILURES)

    @property
    def pending_count(self) -> int:
        """The number of deferred answers that no person has decided."""
        return (self.reviewed_accuracy or self.accuracy).unscored

    def estimate_rate(self, count: int, *, unscored: int = 0) -> Rate:
        """Return `count` of the rows that are not `unscored`, with a conservative interval.

        Only totals are stored, so the interval assumes that the rows of a cluster all agree.
        """
        result = rate(count, self.n - unscored, unscored=unscored, undefined=_NOTHING_DECIDED)
        if self.effective_size is None or result.value is None:
            return result
        low, high = compute_wilson_interval(result.value, self.effective_size * result.n / self.n)
        return replace(result, low=low, high=high, worst_low=None, best_high=None)

    def apply_review(self, choices: Iterable[str]) -> Self:
        """Return the totals with `choices`, the verdicts that people gave to deferred answers."""
        if not (counts := Counter(choices)):
            return replace(self, reviewed_accuracy=None)
        accepted_count = self.verdicts[Verdict.ACCEPT] + counts[Verdict.ACCEPT]
        accuracy = self.estimate_rate(accepted_count, unscored=self.deferred - counts.total())
        was_withheld = self.accuracy.value is None
        if was_withheld and is_overstated(accuracy, accepted_count / self.n, is_one_sided=True):
            accuracy = withhold_rate(accuracy)
        return replace(self, reviewed_accuracy=accuracy)

    def format_headline(self) -> str:
        """Return the accuracy in a few words: a range, unless every answer has a verdict."""
        accuracy = self.reviewed_accuracy or self.accuracy
        if not accuracy.unscored:
            return f"{format_percent(accuracy.value or 0)} of {self.n:,} answers are right."
        worst, best = (format_percent(x or 0) for x in (accuracy.worst, accuracy.best))
        return f"From {worst} to {best} of {self.n:,} answers are right."

    def format_lines(self) -> list[str]:
        """Return the totals as lines of plain text."""
        accepted, rejected = self.verdicts[Verdict.ACCEPT], self.verdicts[Verdict.REJECT]
        causes = ", ".join(f"{n:,} {cause}" for cause, n in self.deferred_for.items())
        lines = [
            f"{self.n:,} graded: {accepted:,} accepted, {rejected:,} rejected, "
            f"{self.deferred:,} deferred{causes and f' ({causes})'.replace('_', ' ')}.",
            _format_accuracy("Accuracy on decided answers", self.accuracy),
        ]
        if judged_count := self.routes[Route.JUDGE]:
            failures = (
                f", and failed on {self.judge_failure_count:,}" if self.judge_failure_count else ""
            )
            lines.append(
                f"The judge rescued {self.fallback_accept_count:,} of {judged_count:,}{failures}."
            )
        if self.reviewed_accuracy:
            label = f"With the {self.deferred - self.pending_count:,} that people decided"
            lines.append(_format_accuracy(label, self.reviewed_accuracy))
        return lines


class _RowBatch(NamedTuple):
    """Columns of consecutive rows."""

    id_hashes: array[int]
    question_hashes: array[int]  # 0 for no question
    verdicts: bytes
    digests: array[int]


class GradeCounter:
    """Counts a stream of grades. Rows that share an id or a question are one cluster.

    The rows' keys are spooled to disk. Summarising takes 8 bytes of memory for each row, and an
    entry for each id or question that repeats.
    """

    def __init__(self) -> None:
        self._grade_counts: Counter[tuple[Verdict, Route, str, str | None]] = Counter()
        self._deferred_text_count = 0
        self._pending: list[tuple[Response, Graded]] = []
        self._batches = Spool[_RowBatch](buffer_size=500)

    def add_grade(self, row: Response, graded: Graded) -> None:
        """Count `graded`, the grade of `row`."""
        self._pending.append((row, graded))
        if len(self._pending) == _BATCH_SIZE:
            self._flush_batch()

    def summarize_grades(self) -> GradeTotals:
        """Return the totals. No grade may be added afterwards."""
        self._flush_batch()
        verdicts = Counter(dict.fromkeys(map(str, Verdict), 0))
        routes = Counter(dict.fromkeys(map(str, Route), 0))
        reasons: Counter[str] = Counter()
        deferral_reasons: Counter[str] = Counter()
        for (verdict, route, reason, deferral_reason), count in self._grade_counts.items():
            verdicts[verdict] += count
            routes[route] += count
            reasons[str(reason)] += count
            if verdict is Verdict.NEEDS_MANUAL_REVIEW:
                deferral_reasons[str(deferral_reason or reason)] += count
        clusters, n = self._count_clusters(), verdicts.total()
        squared_sizes = sum(sum(rows) ** 2 * count for rows, count in clusters.items())
        return GradeTotals(
            n=n,
            verdicts=dict(verdicts),
            routes=dict(routes),
            reasons=dict(reasons.most_common()),
            deferred_for=dict(deferral_reasons.most_common()),
            decided=compute_clustered_rate(_sum_rows(clusters, (1, 1, 0))),
            accuracy=self._compute_accuracy(clusters),
            effective_size=n**2 / squared_sizes if squared_sizes > n else None,
        )

    def write_digests(self, file: IO[bytes]) -> None:
        """Write 64 bits for each row to `file`: the CRC-32 of its question, then of its gold."""
        self._flush_batch()
        file.writelines(batch.digests for batch in self._batches)

    def close(self) -> None:
        """Release the temporary file."""
        self._batches.close()

    def _flush_batch(self) -> None:
        if not self._pending:
            return
        rows, grades = zip(*self._pending, strict=True)
        self._grade_counts.update((g.verdict, g.route, g.reason, g.doubt) for g in grades)
        self._deferred_text_count += sum(
            _has_text_gold(row, graded)
            for row, graded in self._pending
            if graded.verdict is Verdict.NEEDS_MANUAL_REVIEW
        )
        questions = [(row.question or "").strip() for row in rows]
        golds = ["\0".join(map(str, row.gold)) for row in rows]
        digests = [
            crc32(question.encode(errors="replace")) << 32 | crc32(gold.encode(errors="replace"))
            for question, gold in zip(questions, golds, strict=True)
        ]
        self._batches.add(
            _RowBatch(
                array("q", [hash(str(row.id)) for row in rows]),
                array("q", map(hash, questions)),
                bytes([_VERDICT_INDICES[graded.verdict] for graded in grades]),
                array("Q", digests),
            )
        )
        self._pending.clear()

    def _count_clusters(self) -> _ClusterCounts:
        repeated_ids = _find_repeated(batch.id_hashes for batch in self._batches)
        repeated_questions = _find_repeated(batch.question_hashes for batch in self._batches)
        if self._is_question_an_instruction():
            repeated_questions = set()
        # Rows are grouped by their repeated keys; a key that occurs once links nothing.
        groups: defaultdict[tuple[int | None, int | None], list[int]] = defaultdict(lambda: [0] * 3)
        for batch in self._batches:
            for id_, question, verdict in zip(*batch[:3], strict=True):
                id_key = id_ if id_ in repeated_ids else None
                groups[id_key, question if question in repeated_questions else None][verdict] += 1
        single_rows = groups.pop((None, None), [0] * 3)
        counts = Counter(dict(zip([(1, 0, 0), (0, 1, 0), (0, 0, 1)], single_rows, strict=True)))
        names = list(map(str, range(len(groups))))
        clusters = assign_clusters(names, *zip(*groups, strict=True), ignore_constant=False)
        members = defaultdict(list)
        for cluster, group in zip(clusters, groups.values(), strict=True):
            members[cluster].append(group)
        return counts + Counter(tuple(map(sum, zip(*m, strict=True))) for m in members.values())

    def _is_question_an_instruction(self) -> bool:
        """Return True if every row has the same question, but the golds differ."""
        questions, digests = set[int](), set[int]()
        for batch in self._batches:
            questions.update(batch.question_hashes)
            if len(questions) > 1:
                return False
            if len(digests) < 2:
                digests.update(batch.digests)
        return len(digests) > 1

    def _compute_accuracy(self, clusters: _ClusterCounts) -> Rate:
        accuracy = compute_clustered_rate(
            _sum_rows(clusters, (1, 0, None)),
            imputed=(_sum_rows(clusters, (1, 0, 0)), _sum_rows(clusters, (1, 0, 1))),
            undefined=_NOTHING_DECIDED,
        )
        if not accuracy.n:
            return accuracy
        # A wrong text is deferred and never rejected, so leaving those out is biased. Other
        # deferrals can be right or wrong, and are a concern only if nothing was rejected.
        text_count = self._deferred_text_count
        omitted_count = accuracy.unscored if accuracy.value == 1 else text_count
        subset = rate(int(accuracy.count), accuracy.n, unscored=omitted_count)
        is_biased = is_overstated(subset, subset.worst or 0.0, is_one_sided=text_count > 0)
        return withhold_rate(accuracy) if is_biased else accuracy


def _has_text_gold(row: Response, graded: Graded) -> bool:
    if Reason.TEXT_DIFFERS in (graded.reason, graded.doubt):
        return True
    is_number = str(row.gold[0]).lstrip("-").replace(".", "", 1).isdigit()  # saves the parse
    return not is_number and infer_kind(row.gold, question=row.question) is Kind.TEXT


def _find_repeated(columns: Iterator[array[int]]) -> set[int]:
    """Return the nonzero hashes that repeat. Partitioning avoids a set of every hash."""
    partitions = [array("q") for _ in range(_PARTITION_COUNT)]
    for column in columns:
        for value in filter(None, column):
            partitions[value % _PARTITION_COUNT].append(value)
    return {
        value
        for partition in partitions
        if len(set(partition)) < len(partition)
        for value, count in Counter(partition).items()
        if count > 1
    }


def _sum_rows(clusters: _ClusterCounts, scores: tuple[int | None, ...]) -> ClusterTotals:
    """Total each cluster, given the `scores` of the three verdicts. None omits a verdict."""
    totals: Counter[tuple[float, int]] = Counter()
    for row_counts, cluster_count in clusters.items():
        pairs = [(s, n) for s, n in zip(scores, row_counts, strict=True) if s is not None and n]
        if pairs:
            totals[sum(s * n for s, n in pairs), sum(n for _, n in pairs)] += cluster_count
    return totals


def _format_accuracy(label: str, accuracy: Rate) -> str:
    sentence = f"{label}: {replace(accuracy, unscored=0)}."
    if accuracy.value is None and accuracy.n:
        sentence = f"{label}: withheld, as it would leave out wrong answers that were deferred."
    if accuracy.unscored and accuracy.n:
        worst, best = (format_percent(x or 0) for x in (accuracy.worst, accuracy.best))
        sentence += f" Over all answers it is from {worst} to {best}."
    return sentence
