"""The README's chart, as SVG."""

from html import escape

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 320, 56, 590, 48, 280
LINES = {
    "none": ("no filter", "#c0392b"),
    "builtin": ("built-in compaction", "#b9770e"),
    "ours": ("Context Filter", "#1e8449"),
}


def chart(rows, window):
    turns, ceiling = rows[0]["turns"], window * 1.25

    def x(turn):
        return round(LEFT + (RIGHT - LEFT) * (turn - 1) / max(1, turns - 1), 1)

    def y(tokens):
        return round(BOTTOM - (BOTTOM - TOP) * min(tokens, ceiling) / ceiling, 1)

    def label(text, at_x, at_y, style=""):
        return f'<text x="{at_x}" y="{at_y}" {style}>{escape(str(text))}</text>'

    title = f"Largest request of each turn, in tokens ({rows[0]['work']})"
    shapes = ['<rect width="100%" height="100%" fill="white"/>']
    shapes.append(label(title, LEFT, 26, 'font-weight="bold"'))
    for tokens in range(0, window + 1, window // 4):
        stroke = '"#555" stroke-dasharray="5 4"' if tokens == window else '"#e3e3e3"'
        shapes.append(f'<path d="M{LEFT} {y(tokens)}H{RIGHT}" stroke={stroke}/>')
        shapes.append(
            label(f"{tokens // 1000}k", LEFT - 8, y(tokens) + 4, 'text-anchor="end"')
        )
    shapes.append(label("the model's window", RIGHT + 8, y(window) + 4))
    for turn in [1, *range(5, turns + 1, 5)]:
        shapes.append(label(turn, x(turn), BOTTOM + 18, 'text-anchor="middle"'))
    shapes.append(label("turn", RIGHT + 20, BOTTOM + 18))
    for row in rows:
        name, colour = LINES.get(row["subject"], (row["subject"], "#2e5fa3"))
        sizes = row["largest_by_turn"]
        if over := next((n for n, size in enumerate(sizes, 1) if size > window), None):
            sizes, name = sizes[:over], f"{name}: overflows in turn {over}"
        points = " ".join(f"{x(n)},{y(size)}" for n, size in enumerate(sizes, 1))
        shapes.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2.5"/>'
        )
        end = x(len(sizes)) + 8, y(sizes[-1]) + (-6 if over else 12)
        shapes.append(label(name, *end, f'fill="{colour}" font-weight="bold"'))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
    return "\n".join(
        [head + 'font-family="sans-serif" font-size="13">', *shapes, "</svg>\n"]
    )
