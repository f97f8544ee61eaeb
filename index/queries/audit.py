"""The compliance report: whether each recording in scope played a clip."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from earmark.api.recordings import Recordings
from earmark.api.requests import AuditOptions, Progress
from earmark.api.results import AuditRow, AuditStatus, Finding, Match
from earmark.index.backend.protocol import Backend
from earmark.index.kernels.progress import scale_progress
from earmark.index.queries.scope import ScopeEntry, iter_scope
from earmark.index.queries.search_all import Clip, contains_clip, scan_recordings


class _Evidence(NamedTuple):
    """What one version of the clip matched in one recording."""

    is_played: bool
    coverage: float
    version: int  # From 1.
    match: Match | None

    @property
    def rank(self) -> tuple[bool, float, float]:
        """Higher is better. Of the versions that played, the longest contains any shorter one."""
        seconds = self.match.end_seconds - self.match.start_seconds if self.match else 0
        return self.is_played, round(seconds) if self.is_played else self.coverage, self.coverage


def audit_recordings(
    archive: Recordings,
    backend: Backend,
    clips: Sequence[Clip],
    options: AuditOptions,
    progress: Progress,
) -> Iterator[AuditRow]:
    """Yield a row for each recording in scope. `clips` are the accepted versions."""
    best = dict[str, _Evidence]()
    for index, clip in enumerate(clips):
        clip_progress = scale_progress(progress, index / len(clips), (index + 1) / len(clips))
        for finding in scan_recordings(backend, clip, options, clip_progress):
            evidence = _Evidence(
                contains_clip(finding, options.min_coverage),
                finding.coverage,
                index + 1,
                _select_first_match(finding, options.within_seconds),
            )
            previous = best.get(finding.id)
            if not previous or (evidence.rank, bool(evidence.match)) > (
                previous.rank,
                bool(previous.match),
            ):
                best[finding.id] = evidence
    for entry in iter_scope(archive, options.filter):
        yield _create_row(entry, best.get(entry.recording.id), options)


def _select_first_match(finding: Finding, within_seconds: float | None) -> Match | None:
    """Select the match where the clip began: in time if possible, complete, and earliest."""
    return min(
        finding.matches,
        key=lambda match: (
            within_seconds is not None and match.start_seconds > within_seconds,
            int(match.query_start_seconds),
            -round(match.end_seconds - match.start_seconds),
            match.start_seconds,
        ),
        default=None,
    )


def _create_row(entry: ScopeEntry, evidence: _Evidence | None, options: AuditOptions) -> AuditRow:
    status: AuditStatus
    match, reason = evidence and evidence.match, ""
    if evidence and evidence.is_played:
        status = "played"
    elif entry.unchecked or not evidence:
        status, reason = "unchecked", entry.unchecked or "added or changed during the audit"
    elif evidence.coverage:
        status = "partial"
    else:
        status = "missing"
        if match and options.within_seconds is not None:
            reason = f"the clip began after the first {options.within_seconds:g} s"
    return AuditRow(
        id=entry.recording.id,
        status=status,
        reason=reason,
        labels=entry.recording.labels,
        recorded_at=entry.recording.recorded_at,
        coverage=evidence.coverage if evidence else 0.0,
        start_seconds=match.start_seconds if match else None,
        start_time=match.start_time if match else None,
        channel=match.channel if match else None,
        version=evidence.version if evidence and match else None,
    )
