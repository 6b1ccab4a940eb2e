"""A tenant's own usage and budgets, for its own key, and every tenant's budgets, for an admin's."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from sqlalchemy.exc import SQLAlchemyError

from gateway.cluster.budgets import Budgets
from gateway.http.admin import FLUSH_TIMEOUT_S, PRIVATE_HEADERS
from gateway.ledger.reports import questions
from gateway.ledger.reports.explain import BadQuery
from gateway.ledger.reports.scope import Report
from gateway.ledger.write.ledger import Ledger
from gateway.protocol.errors import ApiError, invalid
from gateway.store.errors import reason
from gateway.tenants.budgets import Budget

log = logging.getLogger(__name__)

# What a tenant may ask, and what it gets of the answer. Whatever the report gains stays the operator's.
_PARAMETERS = ("by", "since", "until", "model")
_PARTS = ("scope", "by", "total", "groups")
# Apart from the operator's, so that tenants cannot keep the console waiting.
_MAX_QUERIES = 2


def add_usage_routes(
    app: FastAPI, ledger: Ledger, budgets: Budgets, every_budget: Callable[[], list[tuple[str, Budget]]]
) -> None:
    slots, one_at_a_time = asyncio.Semaphore(_MAX_QUERIES), defaultdict[str, asyncio.Lock](asyncio.Lock)

    def read(parameters: Mapping[str, str]) -> Report:
        ledger.flush(FLUSH_TIMEOUT_S)
        try:
            return questions.report(ledger.database, "usage", parameters)
        except BadQuery as fault:
            raise ApiError(400, str(fault), code="invalid_value") from None
        except SQLAlchemyError as fault:
            log.warning("a report failed: %s", reason(fault))
            raise ApiError(503, "The ledger cannot be read now.", code="store_unavailable") from None

    @app.get("/v1/usage")
    async def usage(request: Request) -> Response:
        tenant: str = request.user.tenant
        for name in request.query_params.keys() - _PARAMETERS:
            raise invalid(
                name, f"This route reports on the key's own tenant. It takes {', '.join(_PARAMETERS)}."
            )
        async with one_at_a_time[tenant], slots:
            report = await run_in_threadpool(read, {"by": "day", **request.query_params, "tenant": tenant})
        own = [budget.shown() for budget in budgets.of(tenant)]
        return JSONResponse(
            {part: report[part] for part in _PARTS} | {"budgets": own}, headers=PRIVATE_HEADERS
        )

    @app.get("/admin/budgets")
    async def list_budgets() -> Response:
        rows = [{"tenant": tenant} | budget.shown() for tenant, budget in every_budget()]
        return JSONResponse({"budgets": rows}, headers=PRIVATE_HEADERS)
