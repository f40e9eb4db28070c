"""Renders reports as self-contained HTML pages."""

from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from cache.common.units import format_size
from server.tools.reporting import plots
from server.tools.reporting.tables import format_count, format_number


def render_page(package: str, template_name: str, **context: Any) -> str:
    """Render the template `template_name` of `package`. All values are escaped.

    The template extends "page.html", and fills its blocks `title`, `content` and, optionally, `style`. The filter
    `render_chart` turns a `Figure` into inline SVG.
    """
    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader("server.tools.reporting", ".")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "format_size": format_size,
        "format_short_size": plots.format_short_size,
        "format_number": format_number,
        "format_integer": "{:,}".format,
        "format_count": format_count,
        "render_chart": _render_chart,
    }
    return environment.get_template(template_name).render(**context)


def _render_chart(figure: Figure) -> Markup:
    return Markup(plots.render_inline_svg(figure))
