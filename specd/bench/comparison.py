"""The logic of `specd bench --drafts`, which measures each draft in its own daemon against one plain baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specd.bench.report import TrialsByTarget, compute_ratio, compute_statistics, compute_throughput
from specd.bench.runner import PLAIN, SPECULATIVE
from specd.config.settings import (
    DRAFT_MODEL_SETTINGS,
    DRAFT_PROCESS_SETTINGS,
    LOOKUP,
    NO_DRAFT,
    get_canonical_model_name,
)
from specd.errors import SettingError

PROBE = "probe"  # the name of the DriftProbe among the benchmark targets
# A draft can change these, for example by taking some of the cores. The probe then differs without any drift.
TARGET_SPEED_SETTINGS = ("backend", "weights", "target_cores", "threads")


@dataclass(frozen=True, slots=True)
class Measurement:
    """The trials on one daemon. `settings` are the daemon's, with their defaults resolved."""

    settings: Mapping[str, Any]
    trials_by_target: TrialsByTarget
    hit_rate: float | None


def parse_draft_list(values: Sequence[str]) -> list[str]:
    """Return NO_DRAFT, which is the baseline, and then each distinct draft in the comma-separated `values`."""
    drafts_by_canonical_name = {NO_DRAFT: NO_DRAFT}
    for draft in filter(None, map(str.strip, ",".join(values).split(","))):
        drafts_by_canonical_name.setdefault(get_canonical_model_name(draft), draft)
    if len(drafts_by_canonical_name) == 1:
        raise SettingError(
            f"--drafts is {','.join(values)!r}, which has no draft to compare with plain decoding. "
            f"List models, heads, auto or {LOOKUP}, separated by commas."
        )
    return list(drafts_by_canonical_name.values())


def get_settings_by_draft(drafts: Sequence[str], settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the daemon settings for each of `drafts`, without those of `settings` that only the others use."""
    has_model = not {LOOKUP, NO_DRAFT}.issuperset(drafts)
    unused_names = {
        NO_DRAFT: (*DRAFT_MODEL_SETTINGS, *DRAFT_PROCESS_SETTINGS),
        LOOKUP: DRAFT_MODEL_SETTINGS if has_model else (),  # its plan warns of a setting that no draft uses
    }
    return {
        draft: {name: value for name, value in settings.items() if name not in unused_names.get(draft, ())}
        | {"draft": draft}
        for draft in drafts
    }


class DraftComparison:
    """Collects the `drafts` entries of the report. The first measurement is the baseline."""

    def __init__(self) -> None:
        self.entries: list[dict[str, Any]] = []
        self._measurements: list[Measurement] = []

    def add_measurement(self, draft: str, measurement: Measurement) -> None:
        """Add the entry of `draft`, whose `measurement` has the targets SPECULATIVE and PROBE."""
        drift = self._compute_drift(measurement)
        self._measurements.append(measurement)
        trials_by_target = {
            SPECULATIVE: measurement.trials_by_target[SPECULATIVE],
            PLAIN: self._measurements[0].trials_by_target[SPECULATIVE],
        }
        entry = {"draft": draft, "error": None, "settings": measurement.settings, "hit_rate": measurement.hit_rate}
        self.entries.append(entry | {"drift": drift} | compute_statistics(trials_by_target, drift or 1.0))

    def add_failure(self, draft: str, message: str) -> None:
        self.entries.append({"draft": draft, "error": message})

    def _compute_drift(self, measurement: Measurement) -> float | None:
        """Return the probe's throughput relative to the first daemon with an equal target, or None without one."""
        for earlier in self._measurements:
            if all(earlier.settings[name] == measurement.settings[name] for name in TARGET_SPEED_SETTINGS):
                return compute_ratio(_get_probe_throughput(measurement), _get_probe_throughput(earlier))
        return None


def _get_probe_throughput(measurement: Measurement) -> float | None:
    return compute_throughput(measurement.trials_by_target[PROBE], aggregate_clients=True)
