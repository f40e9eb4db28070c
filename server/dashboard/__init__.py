"""The live dashboard at `/`: static files that use the same routes as any other client."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Response

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_FILES_BY_ROUTE = {
    "/" if file.name == "index.html" else f"/dashboard/{file.name}": file
    for file in _STATIC_DIRECTORY.iterdir()
    if file.suffix in _MEDIA_TYPES
}

#: These files contain no data, so they need no API key. The page prompts for a key when a request gets a 401.
PUBLIC_PATHS = frozenset(_FILES_BY_ROUTE)


def _create_endpoint(file: Path) -> Callable[[], Awaitable[Response]]:
    async def send_file() -> Response:
        return Response(file.read_bytes(), media_type=_MEDIA_TYPES[file.suffix], headers=_HEADERS)

    return send_file


router = APIRouter(include_in_schema=False)
for _path, _file in _FILES_BY_ROUTE.items():
    router.add_api_route(_path, _create_endpoint(_file), methods=["GET", "HEAD"])
