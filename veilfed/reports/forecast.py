"""What a plan will cost, worked out before any training from the plan and the declared sizes."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from dp.terms import Terms
from secure_agg.threshold import least_threshold
from veilfed.agreement.agreement import Agreement, plan_digest
from veilfed.agreement.terms import RunTerms
from veilfed.display import Block, Shown
from veilfed.plan.regression import RegressionPlan
from veilfed.plan.studies import BuiltInStudyPlan
from veilfed.reports.description import Description, describe
from veilfed.reports.tables import TextTable, evenly_spaced
from veilfed.reports.widths import margins_table, widths_table
from veilfed.text import count, listed, rounded_up
from veilfed.workloads.studies.regression.widths import Width, expected_widths

FORMAT_VERSION = 1
MOST_ROWS = 12


@dataclass(frozen=True)
class Traffic:
    """The model's trainable values, and a round's bytes: of one site, and of the coordinator."""

    parameters: int
    bytes_up: int
    bytes_down: int
    coordinator_sends: int
    coordinator_receives: int


@dataclass(frozen=True)
class Duration:
    """Seconds of work on this machine: for all sites together, and for the largest one deployed."""

    simulation: float
    simulation_features: float
    site: float
    site_features: float
    site_reading: float

    def table(self) -> TextTable:
        rows = [
            [
                "A simulation of all sites",
                *map(_about, (self.simulation, self.simulation_features)),
            ],
            ["The largest site, deployed", *map(_about, (self.site, self.site_features))],
        ]
        caption = (
            "From a few steps on made-up records. It leaves out starting, reading the data and the "
            "network. A pretrained model's features are kept for later runs."
        )
        if self.site_reading:
            caption += (
                f" A deployed site first takes {_about(self.site_reading)} to read its scans, "
                "going by task.voxels."
            )
        width = 3 if self.site_features else 2
        headings = ["", "Training", "Features"][:width]
        return TextTable("Time on this machine", headings, [row[:width] for row in rows], caption)


def _about(seconds: float) -> str:
    size, unit = (
        (3600, "hour") if seconds > 7200 else (60, "minute") if seconds > 120 else (1, "second")
    )
    return f"about {count(math.ceil(float(f'{seconds / size:.2g}')), unit)}"


@dataclass(frozen=True)
class SiteForecast:
    """The figures of the sites that declared one size. The noise is None without privacy."""

    sites: list[str]
    declared_size: int
    terms: Terms
    # The units in a noised sum, and that sum's noise per value as a share of its largest length.
    batch: float
    noise_to_batch: float | None
    # The noise's length against the longest possible gradient, both averaged over the whole run.
    noise_to_signal: float | None

    @property
    def too_small(self) -> bool:
        return (self.noise_to_signal or 0) >= 1

    @property
    def label(self) -> str:
        return self.sites[0] + (f" (+{len(self.sites) - 1})" if len(self.sites) > 1 else "")

    def epsilon_after(self, releases: int) -> float | None:
        validations = self.terms.validations_in(releases)
        return self.terms.epsilon_after(releases * self.terms.steps, validations)


@dataclass(frozen=True)
class Threshold:
    """What one choice of `min_sites` means with shared noise."""

    min_sites: int
    dropouts: int
    noise_factor: float
    fallback_epsilon: float | None


class Forecast(Shown):
    """`final` says that the roster is the real one, so that the run's digest is already known."""

    def __init__(
        self,
        agreement: Agreement,
        terms: RunTerms,
        traffic: Traffic,
        final: bool,
        duration: Duration | None = None,
    ) -> None:
        self.duration = duration
        self.agreement, self.traffic, self.final = agreement, traffic, final
        self.plan, self._sizes = agreement.plan, agreement.roster.sizes
        self._terms, self.quorum = terms, terms.quorum
        by_size: dict[int, list[str]] = {}
        for site, size in self._sizes.items():
            by_size.setdefault(size, []).append(site)
        self.sites = [self._site(sites, size) for size, sites in sorted(by_size.items())]

    @property
    def description(self) -> Description:
        described = describe(self._terms, [site.terms for site in self.sites])
        return replace(described, warnings=described.warnings + self._too_small())

    @cached_property
    def widths(self) -> list[Width]:
        """Of a regression's intervals. Other plans have none."""
        return expected_widths(self._terms) if isinstance(self.plan.study, RegressionPlan) else []

    def thresholds(self) -> list[Threshold]:
        if not self.plan.shares_noise:
            return []
        cohort, colluders, terms = self.quorum.cohort, self.quorum.colluders, self.sites[0].terms
        allowed = evenly_spaced(range(least_threshold(cohort, colluders), cohort + 1), MOST_ROWS)
        choices = []
        for least in sorted({*allowed, self.quorum.min_sites}):
            honest = least - colluders
            other = replace(terms, train=replace(terms.train, noise_shares=honest))
            factor = math.sqrt(cohort / honest)
            choices.append(Threshold(least, cohort - least, factor, other.fallback_guarantee))
        return choices

    def tables(self) -> list[TextTable]:
        tables = [self._noise_table(), self._epsilon_table()] if self.plan.privacy.enabled else []
        if self.plan.shares_noise:
            tables.append(self._threshold_table())
        if isinstance(study := self.plan.study, BuiltInStudyPlan):
            where, widths = study.where, self.widths
            tables.insert(
                0, widths_table(widths, where) if widths else margins_table(self._terms, where)
            )
        return [*tables, self._traffic_table(), *([self.duration.table()] if self.duration else [])]

    def _blocks(self) -> list[Block]:
        """The terms in words are in `description`, and in the statement."""
        return [*self.tables(), *self.description.warnings]

    def to_dict(self) -> dict[str, Any]:
        sites: dict[str, Any] = {}
        for site in self.sites:
            sites |= dict.fromkeys(site.sites, self._site_dict(site))
        return {
            "version": FORMAT_VERSION,
            "plan": plan_digest(self.agreement),
            "run": self.agreement.digest if self.final else None,
            "unit": self.plan.unit,
            "rounds": self.plan.rounds,
            **asdict(self.quorum),
            **asdict(self.traffic),
            "sites": dict(sorted(sites.items())),
            "min_sites_choices": [asdict(choice) for choice in self.thresholds()],
            "description": asdict(self.description),
            **({"widths": [asdict(width) for width in self.widths]} if self.widths else {}),
            **({"seconds": asdict(self.duration)} if self.duration else {}),
        }

    def _site(self, sites: list[str], size: int) -> SiteForecast:
        plan, cohort = self.plan, self.quorum.cohort
        terms = self._terms.site(sites[0])
        rate = terms.train.sampling_rate
        noise = terms.train.noise_multiplier * terms.train.sensitivity / plan.privacy.clip
        if plan.shares_noise or plan.unit == "site":
            # Only the cohort's sum is meant to carry a signal.
            mean_size = sum(self._sizes.values()) / len(self._sizes)
            batch = cohort * (1 if plan.unit == "site" else rate * mean_size)
            noise *= math.sqrt(cohort / terms.train.noise_shares)
            steps = float(plan.rounds)
        else:
            batch = rate * size
            steps = terms.steps * min(terms.cap, plan.rounds * cohort / len(self._sizes))
        if not terms.private:
            return SiteForecast(sites, size, terms, batch, None, None)
        # The rule of thumb fails for masks and texts, where many labels share each gradient.
        if plan.study_table or plan.task.is_dense:
            return SiteForecast(sites, size, terms, batch, noise / batch, None)
        over_the_run = noise / batch * math.sqrt(self.traffic.parameters / steps)
        return SiteForecast(sites, size, terms, batch, noise / batch, over_the_run)

    def _too_small(self) -> list[str]:
        small = [name for site in self.sites if site.too_small for name in site.sites]
        if not small:
            return []
        reason = (
            f"averaged over the whole run, the noise on {self.traffic.parameters:,} parameters is "
            "still longer than any gradient can be"
        )
        if self.plan.shares_noise or self.plan.unit == "site":
            return [
                f"The federation is too small to learn anything: {reason}. "
                "Use a smaller model, a larger epsilon or more sites."
            ]
        return [
            f"Too small to learn anything from its own records: {listed(small)}. There, {reason}. "
            'Use a smaller model, a larger epsilon or noise = "shared".'
        ]

    def _site_dict(self, site: SiteForecast) -> Mapping[str, Any]:
        terms = site.terms
        releases = evenly_spaced(range(1, terms.cap + 1), 1000) if terms.private else []
        return {
            "declared_size": site.declared_size,
            "terms": terms.to_fields(),
            "epsilon_guarantee": terms.guarantee,
            "fallback_epsilon": terms.fallback_guarantee,
            "batch": site.batch,
            "noise_to_batch": site.noise_to_batch,
            "noise_to_signal": site.noise_to_signal,
            "too_small": site.too_small,
            "epsilon_after_releases": {str(n): site.epsilon_after(n) for n in releases},
        }

    def _noise_table(self) -> TextTable:
        records = [
            {
                "Site": site.label,
                "Size": f"{site.declared_size:,}",
                "Rate": f"{site.terms.train.sampling_rate:.3g}",
                "Steps": f"{site.terms.steps:,}",
                "Noise": f"{site.terms.train.noise_multiplier:.4g}",
                "Batch": f"{site.batch:,.0f}",
                "Noise to batch": f"{site.noise_to_batch:.3g}",
                "Noise to signal": "-"
                if site.noise_to_signal is None
                else f"{site.noise_to_signal:.2f}",
            }
            for site in self.sites
        ]
        caption = (
            "Sites of one declared size share a row. Steps are per round, and noise is the noise "
            "multiplier. "
            "Noise to batch is the noise on each value of a mean gradient, in clipping bounds. "
            "Noise to signal is the noise's length over the whole run against the longest possible "
            "gradient; as a rule of thumb, nothing is learnt from 1 up."
        )
        if self.plan.study_table:
            records = [{name: r[name] for name in ("Site", "Size", "Noise")} for r in records]
            caption = (
                "The noise multiplier for a query with an equal share of the budget. The noise on "
                "each value is about this times the query's bound."
            )
        elif self.plan.shares_noise or self.plan.unit == "site":
            caption += " The last three columns are for the whole cohort's sum."
        return TextTable.from_records("Noise", records, caption)

    def _epsilon_table(self) -> TextTable:
        distinct = list({site.terms: site for site in self.sites}.values())
        shown, cap = evenly_spaced(distinct, 5), distinct[0].terms.cap
        rows = [
            [f"{releases:,}", *(rounded_up(site.epsilon_after(releases)) for site in shown)]
            for releases in evenly_spaced(range(1, cap + 1), MOST_ROWS)
        ]
        names = [site.label for site in shown] if len(distinct) > 1 else ["Every site"]
        caption = (
            f"The plan has {count(self.plan.rounds, 'round')}. A site retires after joining "
            f"{cap:,}, failed attempts included, so the last row is its guarantee."
        )
        if self.plan.study:
            caption += " The other rows are for equal shares, and the study may choose others."
        return TextTable("Epsilon per round", ["Rounds joined", *names], rows, caption)

    def _threshold_table(self) -> TextTable:
        records = [
            {
                "min_sites": str(choice.min_sites)
                + " (this plan)" * (choice.min_sites == self.quorum.min_sites),
                "Dropouts survived": str(choice.dropouts),
                "Noise factor": f"{choice.noise_factor:.2f}",
                "Fallback epsilon": rounded_up(choice.fallback_epsilon),
            }
            for choice in self.thresholds()
        ]
        caption = (
            "The noise factor is against one party that holds all the records. "
            f"With local noise it would be {math.sqrt(self.quorum.cohort):.2f}."
        )
        return TextTable.from_records("What each min_sites costs", records, caption)

    def _traffic_table(self) -> TextTable:
        traffic, cohort = self.traffic, self.quorum.cohort
        rows = [
            ["Each site", f"{traffic.bytes_up:,}", f"{traffic.bytes_down:,}"],
            [
                "The coordinator",
                f"{traffic.coordinator_sends:,}",
                f"{traffic.coordinator_receives:,}",
            ],
        ]
        values = "values, as in the first query," if self.plan.study_table else "parameters"
        caption = (
            f"For {self.traffic.parameters:,} {values} and {count(cohort, 'site')} a round. "
            "Keys, shares and ledger lines add a few kB a site, and about 1 kB for each peer."
        )
        if not self._terms.coordinator_sees_sums:
            caption += " In each round one site also gets the encrypted sum, and returns the state."
        return TextTable("Bytes per round", ["", "Sends", "Receives"], rows, caption)
