"""Reading what a finished study has found out of its run folder."""

import json
import logging
from pathlib import Path
from typing import Any

from veilfed.agreement.agreement import Agreement
from veilfed.agreement.pinned_files import pinned_files
from veilfed.agreement.request import request_of
from veilfed.agreement.run_folder import RunFolder
from veilfed.agreement.terms import RunTerms
from veilfed.errors import VeilfedError
from veilfed.plan.loading import PlanSource, load_plan, plain
from veilfed.plan.studies import BuiltInStudyPlan
from veilfed.workloads.registry import terms_of
from veilfed.workloads.studies.built_in import declined, same_sites
from veilfed.workloads.studies.columns import Numbers, readable_columns
from veilfed.workloads.studies.state import read_sums, sums_in
from veilfed.workloads.studies.study import Study, Sum
from veilfed.workloads.studies.workload import study_maker, users_code

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def read_results(run: Path | str, plan: PlanSource | None = None) -> dict[str, Any]:
    """What a study found, from the coordinator's folder or a site's. Reading costs no privacy.

    An estimate is a `value` with the `low` and `high` ends of its interval, or None where the noise
    leaves nothing to say. A study of your own gives its `sums` and, with its `plan`, its `result`:
    no code is loaded because a run folder names it.
    """
    folder = RunFolder(Path(run))
    agreement = folder.read_agreement()
    stored, terms = agreement.plan, terms_of(agreement)
    if not stored.study_table:
        raise VeilfedError(
            f"{folder.path} holds a training run, not a study. To run one, give a plan and --out."
        )
    study = _study(agreement, plan)
    sums = _read_sums(folder, terms, study)
    if folder.summary.is_file() and folder.read_summary().get("overflowed"):
        log.warning(
            "Some counts are too low, as they did not fit the sum: a site holds many times its "
            "declared size."
        )
    if stored.own_study and not same_sites(sums):
        log.warning(
            "The sums are not all from the same sites, as some dropped out. A figure that joins "
            "two of them is wrong unless the study allows for that."
        )
    found: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "kind": "study" if stored.study else "evaluation" if stored.evaluation else "statistics",
        "simulated": agreement.simulated,
        "unit": stored.unit,
        "sites": len(terms.sizes),
        "sites_counted": min(len(each.sites) for each in sums),
        "epsilon": terms.any_site.guarantee,
        "delta": stored.privacy.delta if terms.private else None,
    }
    if stored.filter:
        found["where"] = stored.filter.where
    if stored.evaluation and not agreement.simulated:
        shares = request.test_shares if (request := request_of(folder)) else {}
        found["without_test_share"] = [site for site in sums[0].sites if not shares.get(site)]
    if study and stored.study is None:
        return found | dict(study.result(sums))
    assert stored.study
    found["name"] = stored.study.name
    if isinstance(stored.study, BuiltInStudyPlan):
        found["study"] = stored.study.model_dump(mode="json")
        named = stored.study.named_columns()
        found["ranges"] = {
            name: [column.low, column.high]
            for name, column in readable_columns(stored.task).items()
            if isinstance(column, Numbers) and (named is None or name in named)
        }
    found["sums"] = [
        {"name": s.query.name, "values": s.values.tolist(), "noise": s.noise, "sites": [*s.sites]}
        for s in sums
    ]
    if study is None:
        return found | {"result": None}
    hint = ", which can be read without the plan" * bool(stored.own_study)
    with users_code(stored, f"on this run's sums{hint}"):
        if study.ask(sums) is None:
            text = json.dumps(plain(study.result(sums)))
            return found | {"result": json.loads(text, parse_constant=lambda not_finite: None)}
    reason = (
        f"The run ended after query {len(sums)}, and the study asks for more. If sites dropped "
        "out, a higher study.attempts allows for that."
    )
    if not stored.own_study:
        return found | {"result": declined(reason)}
    raise VeilfedError(f"{reason} The sums can be read without the plan.")


def result_file(folder: RunFolder) -> Path:
    path = folder.find_result()
    if path is None:
        why = "it was encrypted, so only the sites' folders have one"
        why = why if folder.summary.exists() else "it has not finished"
        raise VeilfedError(f"The run in {folder.path} has no result: {why}.")
    return path


def _study(agreement: Agreement, source: PlanSource | None) -> Study | None:
    stored = agreement.plan
    if stored.own_study is None:
        return study_maker(stored, agreement.roster.sizes)()
    if source is None:
        return None
    given = load_plan(source)
    if given.study is None or given.study.name != stored.own_study.name:
        raise VeilfedError(
            f"This run uses {stored.own_study.name!r}, which the plan does not name. "
            "Give its own plan."
        )
    stored = stored.model_copy(update={"folder": given.folder})
    if pinned_files(stored) != agreement.files:
        log.warning(
            "The study's code has changed since the run: this is not what the sites approved."
        )
    return study_maker(stored, agreement.roster.sizes)()


def _read_sums(folder: RunFolder, terms: RunTerms, study: Study | None) -> list[Sum]:
    path = result_file(folder)
    state = read_sums(path, terms, study)
    if state is None:
        raise VeilfedError(f"{path} is damaged, or from a newer veilfed. Restore it, or upgrade.")
    if not (sums := sums_in(state, terms)):
        raise VeilfedError(
            f"The run in {folder.path} ended with no sum, as too many sites dropped out. "
            "Run it again; a higher `attempts` allows for such failures."
        )
    return sums
