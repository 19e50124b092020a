"""Which records simulated sites count."""

from dataclasses import replace

import numpy as np

from veilfed.data.records import Records, join_records
from veilfed.errors import VeilfedError
from veilfed.experiments.partitions import SimulatedData
from veilfed.plan.plan import Plan


def counted_data(plan: Plan, data: SimulatedData, has_test: bool = False) -> SimulatedData:
    """Statistics take all of the data. An evaluation takes the records that training held out.

    `has_test` says that test records were given apart from the plan.
    """
    if plan.evaluation:
        sites = _held_out(data)
    elif has_test or plan.simulation.test:
        sites = data.sites
    else:
        sites = {
            site: join_records([own, data.site_tests[site]]) if site in data.site_tests else own
            for site, own in data.sites.items()
        }
    return replace(data, sites=sites, test=data.test.select_rows(slice(0)), site_tests={})


def _held_out(data: SimulatedData) -> dict[str, Records]:
    if data.site_tests:
        return data.site_tests
    # One test file for sites that each have a data file: nothing says whose a record is.
    count, test = len(data.sites), data.test
    if test.units < count:
        raise VeilfedError(f"{test.units} test records or persons cannot fill {count} sites.")
    units = np.arange(test.units)
    return {site: test.select_units(units[at::count]) for at, site in enumerate(data.sites)}
