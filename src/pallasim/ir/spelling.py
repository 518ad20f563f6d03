"""How the user wrote an operation."""

import ast
import linecache

from pallasim.findings import Location


def expression_at(site: Location) -> ast.expr | None:
    lines = [linecache.getline(site.file, line).encode() for line in range(site.line, site.end_line + 1)]
    if lines:
        lines[-1] = lines[-1][: site.end_column]
    try:
        return ast.parse(b"(" + b"".join(lines)[site.column :] + b")", mode="eval").body
    except (SyntaxError, ValueError):
        return None
