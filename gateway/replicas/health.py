"""One replica: whether it is up, and what it serves."""

import logging
from dataclasses import dataclass, field

import httpx
import msgspec

log = logging.getLogger(__name__)

# A busy engine can be slow to answer. Giving up on it too soon would cool every conversation on it.
_TIMEOUTS_UNTIL_DOWN = 3


class ModelCard(msgspec.Struct, frozen=True):
    id: str
    root: str | None = None
    # An adapter names the model that it is laid over.
    parent: str | None = None
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


@dataclass(slots=True)
class Replica:
    url: str
    up: bool = False
    # As last seen. They outlast an outage, so that the limits drawn from them do not move.
    cards: dict[str, ModelCard] = field(default_factory=dict)
    _timeouts: int = 0
    _fault: str | None = None

    async def probe(self, http: httpx.AsyncClient) -> None:
        try:
            health = await http.get(f"{self.url}/health")
            # Not every OpenAI-compatible server has the route.
            if health.status_code != 404:
                health.raise_for_status()
            listing = (await http.get(f"{self.url}/v1/models")).raise_for_status()
            self.cards = {
                card.id: card for card in msgspec.json.decode(listing.content, type=_ModelList).data
            }
        except httpx.TimeoutException:
            self._timeouts += 1
            if self._timeouts >= _TIMEOUTS_UNTIL_DOWN:
                self.mark_down("it does not answer")
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            hint = "; check `replica_api_key`" if status in (401, 403) else ""
            self.mark_down(f"{error.request.url.path} answers {status}{hint}")
        except httpx.HTTPError:
            self.mark_down("it cannot be reached")
        except msgspec.DecodeError as error:
            self.mark_down(f"/v1/models is not a list of models: {error}")
        else:
            if not self.up:
                log.info("replica %s is up", self.url)
            self.up, self._timeouts, self._fault = True, 0, None

    def mark_down(self, fault: str) -> None:
        if fault != self._fault:
            log.warning("waiting for replica %s: %s", self.url, fault)
        self.up, self._fault = False, fault
