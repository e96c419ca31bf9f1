"""Draws Vega-Lite charts as one small PNG, with no browser and no network."""

import base64
import functools
import io
from collections.abc import Sequence

from PIL import Image

from tensorshare.widgets.converter import convert

ROW_PX, GAP_PX = 1000, 16


def png_of(specs: Sequence[str]) -> str:
    """Return these charts as one PNG in Base64. They fill it row by row, as they do a panel."""
    placed, left, top, bottom = [], 0, 0, 0
    for chart in (Image.open(io.BytesIO(_drawn(spec))).convert("RGBA") for spec in specs):
        if left and left + chart.width > ROW_PX:
            left, top = 0, bottom + GAP_PX
        placed.append((chart, left, top))
        left, bottom = left + chart.width + GAP_PX, max(bottom, top + chart.height)
    sheet = Image.new("RGB", (max(left + chart.width for chart, left, _ in placed), bottom), "white")
    for chart, left, top in placed:
        sheet.paste(chart, (left, top), chart)
    small = io.BytesIO()  # With a palette, the picture takes a fifth of the size.
    sheet.quantize().save(small, "PNG", optimize=True)
    return base64.b64encode(small.getvalue()).decode()


@functools.lru_cache(maxsize=16)
def _drawn(spec: str) -> bytes:
    return bytes(convert("vegalite_to_png", spec, allowed_base_urls=[]))
