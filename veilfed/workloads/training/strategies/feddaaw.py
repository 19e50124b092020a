"""FedDAAW: FedAvg's update, with weights and a cohort that follow from the sites' signals."""

from veilfed.workloads.training.strategies.base import Strategy


class FedDaaw(Strategy):
    weights = "feddaaw"


class FedDaawPaper(Strategy):
    weights = "feddaaw-paper"
