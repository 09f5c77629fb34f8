"""The bill against blind calls, as SVG: a colour for each subject, a point for each setting."""

import itertools
import math
from html import escape

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 440, 72, 730, 72, 384
# Roughly what a character of a label takes up, to keep labels apart.
LETTER_WIDTH, LINE_HEIGHT = 7, 15
RADIUS = 5
KNOWN_SUBJECTS = {
    "none": ("No filter", "#555555"),
    "builtin": ("Built-in compaction", "#b45f06"),
    "ours": ("Context Filter", "#1e8449"),
}
OTHER_COLOURS = ["#2e5fa3", "#8e44ad", "#c0392b"]


def ticks(largest):
    """Round numbers from zero to just past `largest`."""
    rough = max(largest / 6, 1)
    magnitude = 10 ** math.floor(math.log10(rough))
    step = next(n * magnitude for n in (1, 2, 5, 10) if n * magnitude >= rough)
    return range(0, (largest // step + 1) * step + 1, step)


def short(tokens):
    if tokens >= 1_000_000:
        return f"{tokens / 1_000_000:g}M"
    return f"{tokens / 1000:g}k" if tokens >= 1000 else str(tokens)


def caption(row):
    """A point's settings, and a warning if its bill is low because turns failed."""
    words = [f"{name}={value}" for name, value in row["settings"].items()]
    if row["subject"] == "builtin":
        words = [f"at {short(row['settings']['threshold'])}"]
    elif not words:
        words = ["no filter" if row["subject"] == "none" else "defaults"]
    if failed := row["turns"] - row["answered"]:
        words.append(f"{failed} of {row['turns']} turns failed")
    return ", ".join(words)


def text(words, x, y, anchor="start", style=""):
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f"<text {place} {style}>{escape(str(words))}</text>"


def dot(x, y, colour):
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{RADIUS}" fill="{colour}"/>'


def overlap(one, other):
    """The area that two boxes share. A box is (left, top, right, bottom)."""
    width = min(one[2], other[2]) - max(one[0], other[0])
    height = min(one[3], other[3]) - max(one[1], other[1])
    return max(width, 0) * max(height, 0)


class Plot:
    """Two axes that begin at zero, and the space that is taken between them."""

    def __init__(self, rows):
        self.blind_ticks = ticks(max(row["blind"] for row in rows))
        self.bill_ticks = ticks(max(row["billed"] for row in rows))
        self.taken = [
            (x - RADIUS, y - RADIUS, x + RADIUS, y + RADIUS)
            for x, y in map(self.point, rows)
        ]

    def x(self, blind):
        return LEFT + (RIGHT - LEFT) * blind / self.blind_ticks[-1]

    def y(self, billed):
        return BOTTOM - (BOTTOM - TOP) * billed / self.bill_ticks[-1]

    def point(self, row):
        return self.x(row["blind"]), self.y(row["billed"])

    def axes(self):
        for billed in self.bill_ticks:
            y = self.y(billed)
            yield f'<path d="M{LEFT} {y:.1f}H{RIGHT}" stroke="#e8e8e8"/>'
            yield text(short(billed), LEFT - 10, y + 4, "end")
        for blind in self.blind_ticks:
            yield text(blind, self.x(blind), BOTTOM + 19, "middle")
        yield f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="#888"/>'
        across = "Blind calls: the model had to look up what was removed"
        yield text(across, (LEFT + RIGHT) / 2, BOTTOM + 42, "middle")
        up, middle = "Billed tokens, look-ups included", (TOP + BOTTOM) / 2
        yield text(up, -middle, 20, "middle", 'transform="rotate(-90)"')

    def label(self, row, colour):
        """At whichever corner of its point covers least of the other points and labels."""
        words, (x, y) = caption(row), self.point(row)
        width = LETTER_WIDTH * len(words)
        corners = [
            (left, top, left + width, top + LINE_HEIGHT)
            for top in (y - RADIUS - LINE_HEIGHT, y + RADIUS, y + LINE_HEIGHT + RADIUS)
            for left in (x + RADIUS + 2, x - RADIUS - 2 - width)
        ]

        def covered(box):
            outside = overlap(box, box) - overlap(box, (LEFT, 0, WIDTH, BOTTOM))
            return round(outside + sum(overlap(box, other) for other in self.taken))

        left, _, right, bottom = box = min(corners, key=covered)
        self.taken.append(box)
        edge, anchor = (left, "start") if left > x else (right, "end")
        return text(words, edge, bottom - 3, anchor, f'fill="{colour}"')

    def series(self, rows, colour):
        points = sorted(map(self.point, rows))
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" opacity="0.4"/>'
        yield from (dot(x, y, colour) for x, y in points)
        yield from (self.label(row, colour) for row in rows)


def chart(rows, work=None, title=None):
    """Draws the rows of one work. Of two for the same point, the later one counts."""
    work = work or next((row["work"] for row in rows), None)
    latest = {
        (row["subject"], frozenset(map(str, row["settings"].items()))): row
        for row in rows
        if row["work"] == work
    }
    if not (rows := list(latest.values())):
        raise ValueError(f"there are no rows for {work or 'any work'}")
    title = title or f"{work}: lower and further left is better"
    plot, colours, legend_x = Plot(rows), itertools.cycle(OTHER_COLOURS), LEFT
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(title, LEFT, 26, style='font-size="15" font-weight="bold"'),
        *plot.axes(),
    ]
    for subject in dict.fromkeys(row["subject"] for row in rows):
        name, colour = KNOWN_SUBJECTS.get(subject) or (subject, next(colours))
        shapes += [dot(legend_x + RADIUS, 46, colour), text(name, legend_x + 16, 50)]
        legend_x += LETTER_WIDTH * len(name) + 40
        shapes += plot.series([r for r in rows if r["subject"] == subject], colour)
    return "\n".join([*shapes, "</svg>\n"])
