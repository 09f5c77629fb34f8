"""The claims of the finished turns: the user's words, the summary and the replies, and
old tool traffic."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from ..render.history import history_of
from ..render.text import clipped
from ..render.words import SHORT_TOKENS, short_run
from ..select.selection import Memory, Selection
from .newest import last_exchange, stripped, without_traffic

CUT_SHARE = 1 / 3  # of the window: old turns go in steps of this, so that a cut holds


def words_size(chosen: Selection) -> int:
    """Of their short forms, wherever they stand. The rest ranks below the replies."""
    end = max(chosen.start, len(chosen.chat.finished) - 1)
    return sum(short for _, _, short in short_run(chosen, end))


def past_size(chosen: Selection) -> int:
    settings = chosen.settings
    return settings.ruler.size(history_of(chosen).messages, 2 * settings.window.tokens)


def history_size(chosen: Selection) -> int:
    """Of what no higher claim holds."""
    granted = chosen.settings.ruler.size(last_exchange(chosen)) + words_size(chosen)
    return max(0, past_size(stripped(chosen)) - granted)


def cut_points(chosen: Selection, grant: int) -> list[int]:
    """The turns that the history may begin with. They lie on a coarse grid, which is
    twice as fine where there is little room."""
    turns = chosen.chat.finished[chosen.start : -1]
    step = int(chosen.settings.window.tokens * CUT_SHARE)
    step = step if grant > step else step // 2
    cells = [n // step for n in accumulate((t.weight for t in turns), initial=0)]
    edges = [n for n, (a, b) in enumerate(pairwise(cells), 1) if a != b]
    return [chosen.start + n for n in sorted({0, *edges, len(turns)})]


def shrinking_limits(start: int, least: int) -> Iterator[int]:
    while start > least:
        yield start
        start = start * 3 // 4
    yield least


def shrink_history(chosen: Selection, grant: int) -> Selection:
    """Long messages and images yield to replies, replies to the summary, and notes and
    the summary go last. What that leaves is for the long messages."""
    settings = chosen.settings
    grant -= min(settings.match_tokens, grant // 3)
    limit = grant + settings.ruler.size(last_exchange(chosen)) + words_size(chosen)

    def first_within(forms: list[Selection]) -> Selection:
        at = bisect_left(
            forms[:-1], True, key=lambda f: past_size(stripped(f)) <= limit
        )
        return forms[at]

    # One huge reply must not take all that is before it with it.
    window, earlier = settings.window.tokens, chosen.chat.finished[chosen.start : -1]
    has_huge = any(turn.weight > max(grant, window // 2) for turn in earlier)
    longest_reply = min(window // 6, grant // 2) if has_huge else chosen.longest_reply
    short = replace(chosen, longest_message=SHORT_TOKENS, longest_reply=longest_reply)
    forms = [replace(short, start=start) for start in cut_points(chosen, grant)]
    plain, summary = replace(forms[-1], has_notes=False), chosen.summary
    for tokens in shrinking_limits(grant, SHORT_TOKENS) if summary.text else [0]:
        text = clipped(summary.text, tokens, settings)
        forms.append(replace(plain, summary=summary._replace(text=text)))
    wordless = replace(
        plain, summary=Memory(), word_tokens=max(0, words_size(chosen) + grant - 100)
    )
    form = first_within([*forms, wordless])
    if form.start > chosen.start and form is not wordless and grant > SHORT_TOKENS:
        form = replace(form, summary_wanted=form.start)
    longer = shrinking_limits(window, SHORT_TOKENS)
    return first_within([replace(form, longest_message=tokens) for tokens in longer])


def traffic_size(chosen: Selection) -> int:
    return max(0, past_size(chosen) - past_size(without_traffic(chosen)))


def shrink_traffic(chosen: Selection, grant: int) -> Selection:
    """All of it goes at once, but for the newest turn's if that fits alone."""
    turns = chosen.chat.finished
    kept = chosen.kept.intersection(turns[-1].calls)
    newest = replace(chosen, kept=kept, kept_from=max(chosen.kept_from, len(turns) - 1))
    return newest if traffic_size(newest) <= grant else without_traffic(chosen)
