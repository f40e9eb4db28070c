"""Builds the FastAPI application. `build_http_config` adds the middleware."""

from typing import Any

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.routing import Route

from cache.common.errors import UserError
from server import dashboard
from server.api import chat, completions, generate, status, tokenization
from server.api.agents import messages, responses
from server.api.app_state import VERSION, AppState
from server.api.auth import DOCS_ASSETS_PATH, PUBLIC_PATHS
from server.api.errors import handle_error, handle_uncaught_error

_ROUTERS = [
    module.router for module in (generate, completions, chat, responses, messages, tokenization, status, dashboard)
]
ROUTE_PATHS = PUBLIC_PATHS | {
    route.path_format for router in _ROUTERS for route in router.routes if isinstance(route, Route)
}


def build_app(state: AppState) -> FastAPI:
    error_responses: dict[int | str, Any] = {"4XX": {"description": "`error.message` names the cause."}}
    app = FastAPIOffline(
        title="stateserve",
        version=VERSION,
        redoc_url=None,
        static_url=DOCS_ASSETS_PATH,
        responses=error_responses,
    )
    app.state.app_state = state
    # This only adds the Authorize button to /docs. `AuthMiddleware` checks the key.
    dependencies = [Depends(HTTPBearer(auto_error=False))] if state.options.api_keys else []
    for router in _ROUTERS:
        app.include_router(router, dependencies=dependencies)
    add_error_handlers(app)
    return app


def add_error_handlers(app: FastAPI) -> None:
    for error_class in (UserError, HTTPException, RequestValidationError):
        app.add_exception_handler(error_class, handle_error)
    app.add_exception_handler(Exception, handle_uncaught_error)
