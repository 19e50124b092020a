"""Auditing a folder. This needs no records, no private key and no torch."""

from pathlib import Path

from dp.account import Balance
from protocol.errors import ProtocolError
from protocol.roster import StandingRoster
from veilfed.agreement.home_folder import HomeFolder
from veilfed.agreement.request import FEDERATION_FILE, REQUEST_FILE, federation_in, request_of
from veilfed.agreement.run_folder import OWNER_FILE, RunFolder, folder_owner
from veilfed.audit.arguments import check_site_home, coordinator_folder, digest_digits, run_folder
from veilfed.audit.coordinator_log import CoordinatorLog
from veilfed.audit.findings import Audit, Finding, HomeAudit
from veilfed.audit.lifetime import check_account, fallback_spent, read_account
from veilfed.audit.results import check_model, check_results, check_trained
from veilfed.audit.site_ledger import SiteLedger
from veilfed.errors import VeilfedError
from veilfed.text import listed
from veilfed.workloads.registry import terms_of


def audit_folder(
    folder: Path | str,
    roster_digest: str | None = None,
    coordinator: Path | str | None = None,
    opacus: bool = False,
) -> Audit | HomeAudit:
    """Verify a run folder, a site's own folder for a run, or a site's home with all its runs.

    `roster_digest` is the roster's or the whole run's digest, from a source that you trust.
    `coordinator` is the coordinator's folder, to hold a site's own ledger to its log.
    `opacus` adds Opacus's accountant as a second opinion, and needs torch.
    """
    home = HomeFolder(Path(folder))
    if RunFolder(home.path).holds_run or not home.card.is_file():
        return audit_run(folder, roster_digest, coordinator, opacus)
    check_site_home(home)
    if roster_digest is not None or coordinator is not None:
        raise VeilfedError(
            f"{folder} holds all of a site's runs, and a digest or a coordinator belongs to one. "
            f"Name one of the folders in {home.runs}."
        )
    return _audit_home(home, opacus)


def audit_run(
    path: Path | str,
    roster_digest: str | None = None,
    coordinator: Path | str | None = None,
    opacus: bool = False,
) -> Audit:
    """As `audit_folder`, for one run."""
    folder = run_folder(path)
    home, hub = HomeFolder.around(folder), folder.read_agreement().roster.coordinator
    if home is None or (home.read_card().name == hub.name and not home.account.exists()):
        return _audit_run(folder, None, None, roster_digest, coordinator, opacus)
    problems: list[Finding] = []
    account = read_account(home, problems)
    result = _audit_run(folder, home, account, roster_digest, coordinator, opacus)
    result.problems += problems
    return result


def _audit_run(
    folder: RunFolder,
    home: HomeFolder | None,
    account: Balance | None,
    roster_digest: str | None,
    coordinator: Path | str | None,
    opacus: bool,
) -> Audit:
    agreement = folder.read_agreement()
    own_site = home.read_card().name if home else folder_owner(folder, agreement)
    if own_site and own_site not in agreement.roster.sites:
        raise VeilfedError(f"{folder.path} holds a run that {own_site} has no part in.")
    names = [own_site] if own_site else list(agreement.roster.sites)
    terms = terms_of(agreement)
    ledgers = [SiteLedger(agreement, terms, folder, site) for site in names]
    sites = {ledger.party: ledger.result for ledger in ledgers}
    result = Audit(agreement, terms, own_site, sites, [], None, [], [], account)
    result.federation = _check_request(result, folder)
    _check_digest(result, folder, roster_digest)

    if own_site is None and coordinator is not None:
        raise VeilfedError(
            f"{folder.path} is not a site's own folder. Leave out the coordinator's."
        )
    log_folder = folder if coordinator is None else coordinator_folder(coordinator, agreement)
    if own_site is None or coordinator is not None:
        _check_log(result, log_folder, ledgers)
    else:
        result.notes.append(
            f"This folder belongs to {own_site}, so only its ledger was checked. To compare it "
            "with what the coordinator saw, audit this run with --coordinator DIR."
        )
    if own_site:
        _check_own_folder(result, folder, home, own_site)
        _check_own_ending(result, folder, ledgers[0])
    if home:
        check_account(result, home, ledgers[0])
    result.problems += [problem for ledger in ledgers for problem in ledger.problems]
    _check_strays(result, folder)
    if opacus:
        _ask_opacus(result, folder)
    return result


def _check_own_folder(result: Audit, folder: RunFolder, home: HomeFolder | None, site: str) -> None:
    agreement, faults = result.agreement, {}
    if folder_owner(folder, agreement) != site:
        faults[folder.path / OWNER_FILE] = "the site's mark is missing, so this is not its folder."
    # A link in a home must not lend its target's name to the check.
    place = folder.path if home and folder.path.parent == home.runs else folder.path.resolve()
    if home and place.name != home.run(agreement.digest).path.name:
        faults[folder.path] = f"it holds run {agreement.digest[:16]}, and is named for another."
    others = (folder.ledger(other) for other in agreement.roster.sites if other != site)
    for path in (folder.log, folder.summary, folder.checkpoint, *others):
        if path.exists():
            faults[path] = "only a coordinator's folder has this file, and this is a site's."
    result.problems += [Finding(site, str(path), reason) for path, reason in faults.items()]


def _check_request(result: Audit, folder: RunFolder) -> StandingRoster | None:
    """Returns the federation's roster, if the folder has one with all the run's keys."""
    try:
        result.request, federation = request_of(folder), federation_in(folder.path)
        if federation and (not result.request or result.request.unknown_to(federation)):
            raise VeilfedError(f"{FEDERATION_FILE} is not the roster of this run's parties.")
    except (VeilfedError, ProtocolError) as error:
        result.problems.append(Finding("analyst", str(folder.path / REQUEST_FILE), str(error)))
        return None
    return federation


def _check_digest(result: Audit, folder: RunFolder, expected: str | None) -> None:
    agreement, federation = result.agreement, result.federation
    if expected is None:
        trusted = "the run digest from a source that you trust, such as the signed statement"
        if federation:
            trusted = f"the digest of roster {federation.number} that the sites compared by phone"
        result.notes.append(
            "The keys were taken from the folder's own roster. To rule out that the whole folder "
            f"was replaced, audit this run with --roster-digest and {trusted}."
        )
        return
    digits, (_, roster) = digest_digits(expected, agreement), result.known_roster
    if not any(
        known.startswith(digits) for known in (agreement.roster.digest, roster, agreement.digest)
    ):
        whose = f"that of roster {federation.number}" if federation else "its roster's"
        reason = (
            f"the digest supplied is neither this run's, {agreement.digest[:32]}, nor "
            f"{whose}, {roster[:32]}. Unless you mistyped it, this is another "
            "run or the folder was replaced."
        )
        result.problems.append(Finding("roster", str(folder.path / "roster.json"), reason))


def _check_log(result: Audit, folder: RunFolder, ledgers: list[SiteLedger]) -> None:
    log = CoordinatorLog(result.agreement, result.terms, folder)
    for ledger in ledgers:
        log.cross_check(ledger)
    # With a site's own folder, the other sites' figures come from the coordinator's copies.
    rest = result.agreement.roster.sites.keys() - result.sites.keys()
    copies = [SiteLedger(result.agreement, result.terms, folder, site) for site in sorted(rest)]
    for copy in copies:
        log.cross_check(copy)
        result.problems += copy.problems
    log.check_figures([*ledgers, *copies])
    result.notes += log.notes
    if not log.length:
        log.fall_short("this is no site's own folder, and a coordinator starts its log at once")
    if folder.summary.exists() and not log.close:
        log.fall_short(f"{folder.summary.name} is written only after the closing entry")
    result.attempts, result.ending = log.attempts, log.close.reason if log.close else None
    result.problems += log.problems
    result.withdrawals = log.withdrawals
    result.notes += [f"{site} withdrew after round {n}." for site, n in log.withdrawals.items()]
    check_trained(result, folder, log)
    if result.own_site or not log.close:
        return
    sound = [ledger for ledger in ledgers if not ledger.problems]
    check_results(result, folder, log, sound)
    if away := [ledger.party for ledger in sound if ledger.result.closed is None]:
        result.notes.append(
            f"The coordinator's copy has no closing entry from {listed(away)}. A site that was "
            "away at the end may have spent more than the copy shows, up to its guarantee. "
            "Audit its own folder."
        )


def _check_own_ending(result: Audit, folder: RunFolder, ledger: SiteLedger) -> None:
    result.ending = ledger.result.closed
    if ledger.close:
        check_model(result, ledger.party, folder, ledger.close.model, ledger.close.keyed)
    if ledger.close or ledger.problems:
        return
    if folder.result.exists():
        ledger.fall_short(
            "the final model is there and the closing entry is not. "
            "If the site was killed just as the run ended, start it again"
        )
    else:
        result.notes.append(f"The ledger of {ledger.party} is open after line {ledger.length}.")


def _check_strays(result: Audit, folder: RunFolder) -> None:
    for path in sorted(folder.ledgers.glob("*.jsonl")):
        # macOS leaves a "._" file beside each that it copies to a stick or a share.
        if path.stem not in result.agreement.roster.sites and not path.name.startswith("._"):
            result.problems.append(Finding(path.stem, str(path), "the roster has no such site."))


def _ask_opacus(result: Audit, folder: RunFolder) -> None:
    try:
        from dp.sgd.second_opinion import opacus_bounds
    except ImportError:
        raise VeilfedError("A second opinion needs torch and opacus. Install them.") from None
    for site in result.sites.values():
        if site.approval is None or site.epsilon is None:
            continue
        bounds = opacus_bounds(tuple(site.releases), site.approval.terms.delta)
        if bounds is None:
            result.notes.append(f"Opacus's accountant gives no answer for {site.name}'s releases.")
            continue
        least, site.opacus_epsilon = bounds
        if least > site.epsilon:
            reason = f"Opacus finds epsilon to be at least {least:.4f}, above {site.epsilon:.4f}."
            result.problems.append(Finding(site.name, str(folder.ledger(site.name)), reason))


def _audit_home(home: HomeFolder, opacus: bool) -> HomeAudit:
    result = HomeAudit(home.read_card().name, None, [], [])
    result.account = read_account(home, result.problems)
    reserved = result.account.runs.values() if result.account else []
    expected = [home.run(run.run).path for run in reserved if run.released]
    kept = sorted(path for path in home.runs.glob("*") if path.is_dir())
    for path in dict.fromkeys(expected + kept):
        try:
            result.runs.append(
                _audit_run(RunFolder(path), home, result.account, None, None, opacus)
            )
        except (VeilfedError, ProtocolError) as error:
            reason = str(error) if path.exists() else "the account shows releases, but it is gone."
            result.problems.append(Finding(result.site, str(path), reason))
    if result.account:
        result.fallback = fallback_spent(result.account, result.runs)
    return result
