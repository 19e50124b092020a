"""`veilfed stats`."""

from veilfed.cli.estimates import AsJson, NewFolder, Source, read_finished, require_out, show
from veilfed.cli.options import Seed, Settings


def stats(
    source: Source,
    out: NewFolder = None,
    seed: Seed = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Read a run's private counts, means and quantiles, or simulate one from a plan."""
    if source.is_dir():
        return show(read_finished(source, out, seed, settings), as_json)
    out = require_out(source, out)

    from veilfed.experiments.statistics import statistics
    from veilfed.plan.loading import parse_overrides

    show(statistics(source, out, seed=seed, overrides=parse_overrides(settings or [])), as_json)
