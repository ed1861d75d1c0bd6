"""A self-contained HTML page."""

import base64
from html import escape

from imr_fast.reports.tables import Table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.05em; margin-top: 1.8em }
img { max-width: 100%; margin-top: 1.5em } table { border-collapse: collapse }
th, td { padding: .2em .8em; border-bottom: 1px solid #ddd; text-align: right }
th:first-child, td:first-child { text-align: left }
"""


def _table(table: Table) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = "\n".join([line("th", table.header), *(line("td", row) for row in table.rows)])
    return f"<h2>{escape(table.title)}</h2>\n<table>\n{rows}\n</table>"


def _picture(name: str, png: bytes) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{escape(name.removesuffix(".png"))}" src="{source}">'


def page(title: str, remarks: list[str], tables: list[Table], pictures: dict[str, bytes]) -> str:
    """The first table, then the pictures, then the other tables."""
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="imr_fast-format" content="1">',
            f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n<h1>{escape(title)}</h1>",
            *(f"<p>{escape(remark)}</p>" for remark in remarks),
            _table(tables[0]),
            *(_picture(name, png) for name, png in pictures.items()),
            *map(_table, tables[1:]),
            "</html>\n",
        ]
    )
