"""The errors that this package raises."""


class DpError(Exception):
    """A request that cannot be met privately. The text names the cause and the remedy."""


class BudgetError(DpError):
    """A budget that no noise can meet, or a spend that does not fit one."""


class LedgerError(DpError):
    """A ledger that cannot be read or written, or that is not as its site signed it."""


class RestoredLedgerError(LedgerError):
    """A ledger that lacks a line which its own site signed."""


class AccountError(DpError):
    """A lifetime account that is missing or in use, or a request that its history forbids."""


class Unsupported(Exception):
    """A path cannot give exact gradients for this model, so the engine takes another."""
