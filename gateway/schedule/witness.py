"""What a scheduler reports of its doings. This one does nothing with them."""

from gateway.schedule.request import Outcome
from gateway.schedule.spans import Span
from gateway.schedule.ticket import Ticket


class Witness:
    def placed(self, ticket: Ticket) -> None:
        """It has a lease, has joined the queue, or now waits for other replicas."""

    def prefilled(self, ticket: Ticket) -> None:
        pass

    def ended(self, ticket: Ticket, outcome: Outcome, claim_s: float) -> None:
        """Its lease was released, or it left the queue."""

    def refused(self, ticket: Ticket) -> None:
        pass

    def timed(self, replica: str, tokens: tuple[int, int, int], span: Span, other_calls: int) -> None:
        """A replica's cost model has a new sample."""
