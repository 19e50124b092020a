"""`veilfed simulate`."""

from veilfed.cli.options import Jobs, OutFolder, PlanFile, Scheduler, Seed, Settings
from veilfed.cli.progress import Progress, show_summary
from veilfed.cli.terminal import errors, text
from veilfed.errors import VeilfedError


def simulate(
    plan: PlanFile,
    out: OutFolder,
    seed: Seed = None,
    settings: Settings = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Train with simulated sites."""
    from veilfed.plan.loading import load_plan, parse_overrides
    from veilfed.runs.folder import RunFolder

    # These checks are quick, and come before the seconds that importing torch takes.
    loaded = load_plan(plan, parse_overrides(settings or []))
    RunFolder(out).check_unused()

    from veilfed.experiments.simulation import Simulation

    simulation = Simulation(loaded, seed=seed)
    progress = Progress(simulation.plan.rounds)
    try:
        summary = simulation.run_with_advice(RunFolder(out), progress, jobs, scheduler)
    except KeyboardInterrupt:
        errors.print(text(f"Stopped. A simulation does not resume: delete {out} to use it again."))
        raise
    show_summary(summary, out)
    if not summary["rounds"]:
        raise VeilfedError("No round succeeded, so the model is untrained.")
