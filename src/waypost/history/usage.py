"""What model requests consumed, and how much a run may consume."""

from dataclasses import asdict, dataclass

from waypost.errors import ValidationError
from waypost.history.values import check_count, fingerprint

_MAX_COST_USD = 2**53  # No sum of such can overflow.


@dataclass(frozen=True, slots=True)
class WorkflowUsage:
    """Tokens and cost. `cost_usd` is None once any request's price is unknown."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "WorkflowUsage") -> "WorkflowUsage":
        return WorkflowUsage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost_usd is None or other.cost_usd is None else self.cost_usd + other.cost_usd,
        )


NO_USAGE = WorkflowUsage(cost_usd=0.0)


def checked_usage(usage: WorkflowUsage, what: str) -> WorkflowUsage:
    """One report, before it is added to a run. A negative count would win back budget."""
    for name in ("requests", "input_tokens", "output_tokens"):
        check_count(getattr(usage, name), f"{what} has a usage whose {name}", least=0)
    if not 0 <= (usage.cost_usd or 0) < _MAX_COST_USD:
        raise ValidationError(f"{what} has a cost of {usage.cost_usd}. For an unknown price, use None.")
    return usage


@dataclass(frozen=True, slots=True)
class WorkflowBudget:
    """A run that reaches a limit suspends before its next model request, and asks whether to raise it."""

    max_tokens: int | None = None
    max_cost_usd: float | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_count(self.max_tokens, "max_tokens")
        cost = self.max_cost_usd
        if cost is not None and not (type(cost) in (int, float) and 0 < cost < _MAX_COST_USD):
            raise ValidationError(f"max_cost_usd must be a number above 0 and under 2**53; got {cost!r}.")

    @property
    def hash(self) -> str:
        return fingerprint(asdict(self))

    def reached(self, usage: WorkflowUsage) -> str | None:
        """Why `usage` leaves no room for another request, if it does not."""
        if self.max_tokens is not None and usage.total_tokens >= self.max_tokens:
            return f"The run has used {usage.total_tokens:,} tokens of its budget of {self.max_tokens:,}."
        if self.max_cost_usd is None:
            return None
        if usage.cost_usd is None:
            return f"A model's price is unknown, so the budget of ${self.max_cost_usd:g} cannot be kept."
        if usage.cost_usd >= self.max_cost_usd:
            return f"The run has cost ${usage.cost_usd:.4g} of its budget of ${self.max_cost_usd:g}."
        return None

    def raised(self, usage: WorkflowUsage) -> "WorkflowBudget":
        """What a plain approval grants: each limit that was reached, once more. An unknown price lifts its limit."""
        tokens, cost = self.max_tokens, self.max_cost_usd
        if tokens is not None and usage.total_tokens >= tokens:
            tokens += usage.total_tokens
        if usage.cost_usd is None:
            cost = None
        elif cost is not None and usage.cost_usd >= cost:
            cost += usage.cost_usd
        return WorkflowBudget(tokens, cost)
