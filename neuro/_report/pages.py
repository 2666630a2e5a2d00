"""Rendering of the HTML templates."""

import base64
import math
from functools import cache

import jinja2

from neuro._plotting.layout.colors import format_number


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("neuro"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["format_number"] = format_number
    environment.filters["format_score"] = format_score
    return environment


def format_score(value: float) -> str:
    """Format a score or a correlation with two decimals."""
    return "n/a" if math.isnan(value) else f"{value:.2f}".replace("-", "−")


def render_template(template: str, **values: object) -> str:
    return _create_environment().get_template(template).render(**values)


def encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")
