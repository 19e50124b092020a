"""`veilfed simulate`."""

from veilfed.cli.options import OutFolder, PlanFile, Seed, Settings
from veilfed.cli.progress import Progress, show_summary


def simulate(plan: PlanFile, out: OutFolder, seed: Seed = None, settings: Settings = None) -> None:
    """Train with simulated sites in this process."""
    from veilfed.plan.loading import load_plan, parse_overrides
    from veilfed.runs.folder import RunFolder

    # These checks are quick, and come before the seconds that importing torch takes.
    loaded = load_plan(plan, parse_overrides(settings or []))
    RunFolder(out).check_unused()

    from veilfed.experiments.simulation import Simulation

    simulation = Simulation(loaded, seed=seed)
    show_summary(simulation.run(RunFolder(out), Progress(simulation.plan.rounds)), out)
