"""Renders a template to one self-contained HTML file."""

import base64
import io
import math
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image

from nnunet_mlm.io.files import write_atomically
from nnunet_mlm.reporting.rendering import SLICE_COUNT, get_label_color

_PACKAGES = ("nnunet-mlm", "nnunetv2", "torch", "SimpleITK")
_JPEG_QUALITY, _PLOT_DPI = 80, 130


def write_html(path: Path, template: str, **variables: Any) -> None:
    """Render `template` with `variables` and the package versions, and write it atomically to `path`."""
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"number": _format_number, "color": lambda label: to_hex(get_label_color(label).tolist())}
    versions = {name: version(name) for name in _PACKAGES} | {"Python": platform.python_version()}
    text = environment.get_template(template).render(versions=versions, slice_count=SLICE_COUNT, **variables)
    with write_atomically(path) as staging:
        staging.write_text(text, encoding="utf-8", errors="replace")


def _format_number(value: float, format_spec: str = ".2f") -> str:
    return "\N{EN DASH}" if math.isnan(value) else format(value, format_spec)


def encode_jpeg(pixels: np.ndarray) -> str:
    """Return the RGB array `pixels` as a JPEG data URL."""
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "jpeg", quality=_JPEG_QUALITY, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def encode_png(figure: Figure) -> str:
    """Return `figure` as a PNG data URL."""
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=_PLOT_DPI)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
