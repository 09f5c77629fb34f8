"""Keyword search over passages of text, in any script."""

import re
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from ..chat.messages import sendable

MOST_TERMS, MOST_HITS = 48, 1000
# How much of a hit's score goes to the texts one to four places away: an answer
# often shares no word with the question that it follows.
NEIGHBOURS = (0.6, 0.4, 0.25, 0.15)
# Thai, Lao, Myanmar, Khmer, kana and Han.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
)
UNSPACED_RUN = re.compile(f"([{UNSPACED}]+)")
JOINERS = "_./:-"
RUSSIAN_ENDING = re.compile(
    "(?<=[а-я]{3})(?:(?:[аеияы]|ова)(?:ть|ла?|л[ио]|ет|ют|ем)|ит|ат|ят|ут|и?[яа](?:ми|х|м)"
    "|[иы](?:ми|х|м|й|е)|[ое](?:го|му|й|м|в|е|ю)|[аяи]я|[уюиь]ю|ии|[аеиоуыэюяьй])(?:ся|сь)?$"
)
STOP_WORDS = frozenset(
    """a about an and any are as at be been but by can could did do does for from had has
    have he her him his how i if in is it its me my of on or our s she so t than that the
    their them there they this to us was we were what when where which who why will with
    would you your а без бы был была были было в во вы где да для до же за и из или к как
    какая какие какой когда кто ли мы на не но о об он она они от по про с со то ты у что
    это я""".split()  # noqa: SIM905
)
# Words that steer a chat, and say nothing of its subject.
SMALL_TALK = frozenset(
    """again ahead alright all awesome brief briefly bye carry cheers continue cool d doc
    document dr explain file fine give go going good got great hello hey hi just keep let ll
    looks lot m main makes more much next nice no nope not now ok okay overview perfect
    please points proceed re really right sense sounds summarise summarize summary sure tell
    text thank thanks tl tldr try ve very well yeah yep yes
    большое дальше давай документ еще кратко нет ок отлично перескажи пожалуйста понятно
    привет продолжай резюмируй спасибо хорошо этот файл
    bitte danke gracias ja merci nein oui sí sigue weiter""".split()  # noqa: SIM905
)
UNSPACED_SMALL_TALK = re.compile(
    "谢谢你?|好的|继续|你好|可以|请|总结|概括|一下|这[个份篇]|文[档件章]|ありがとう|続けて|はい"
)


def spans_of(text: str, size: int) -> Iterator[tuple[int, int]]:
    """Passages of up to `size` characters that end between lines or words if they can."""
    start = 0
    while start < len(text):
        end = min(start + size, len(text))
        if end < len(text):
            edges = (
                text.rfind(edge, start + size // 2, end)
                for edge in ("\n", "。", ". ", " ", ",")
            )
            end = next((edge + 1 for edge in edges if edge > 0), end)
        yield start, end
        start = end


def indexable(text: str) -> str:
    """Scripts without spaces are indexed by character and found by pairs of them."""
    text = text.replace("\\n", " ")
    if text.isascii():
        return text
    pieces = UNSPACED_RUN.split(sendable(text).replace("\ufe0f", " "))
    pieces[1::2] = map(" ".join, pieces[1::2])
    return " ".join(pieces).replace("ё", "е").replace("Ё", "Е")


def words_in(text: str) -> list[str]:
    """Vowel signs are part of a word, which `\\w` does not know."""
    kept = (
        c if c in JOINERS or unicodedata.category(c)[0] in "LNM" else " " for c in text
    )
    return list(filter(None, (word.strip(JOINERS) for word in "".join(kept).split())))


def keywords(query: str) -> list[str]:
    """Phrases to search for. One that ends in `*` is a stem."""
    terms = []
    pieces = UNSPACED_RUN.split(query.lower().replace("ё", "е"))
    for run in pieces[1::2]:
        terms += [run, *(run[i : i + 2] for i in range(len(run) - 1))]
    words = words_in(" ".join(pieces[::2]))
    for word in [word for word in words if word not in STOP_WORDS] or words:
        if re.fullmatch("[а-я]{3,}|[\uac00-\ud7a3]+", word):
            terms.append(RUSSIAN_ENDING.sub("", word) + "*")
        else:
            terms += [word, *(p for p in re.split(f"[{JOINERS}]", word) if len(p) > 2)]
    return list(dict.fromkeys(terms))[:MOST_TERMS]


def question_keywords(question: str) -> list[str]:
    """For a user's message, which may have none. Of a long one, its two ends count."""
    text = question if len(question) <= 600 else f"{question[-400:]} {question[:200]}"
    words = words_in(UNSPACED_SMALL_TALK.sub(" ", text.lower().replace("ё", "е")))
    return keywords(
        " ".join(w for w in words if w not in STOP_WORDS and w not in SMALL_TALK)
    )


class Index:
    """Passages are known by the order in which they were added."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.size = 0
        self.db = sqlite3.connect(":memory:", check_same_thread=False)
        self.db.execute(
            "CREATE VIRTUAL TABLE passage USING fts5(text, content='', tokenize="
            "\"porter unicode61 remove_diacritics 2 categories 'L* N* M* Co'\")"
        )
        # Merging segments would make indexing grow faster than the text.
        for option in (("automerge", 0), ("crisismerge", 1000)):
            self.db.execute("INSERT INTO passage(passage, rank) VALUES (?, ?)", option)
        self.add(texts)

    def add(self, texts: Iterable[str]) -> None:
        rows = enumerate(map(indexable, texts), self.size)
        with self.db:
            added = self.db.executemany(
                "INSERT INTO passage(rowid, text) VALUES (?, ?)", rows
            )
        self.size += max(0, added.rowcount)

    def scores(self, terms: list[str]) -> dict[int, float]:
        """By BM25. Each term is quoted, so that nothing in it is an operator."""
        phrases = (
            f'"{indexable(t.rstrip("*"))}"' + "*" * t.endswith("*") for t in terms
        )
        return dict(
            self.db.execute(
                "SELECT rowid, -bm25(passage) FROM passage WHERE passage MATCH ?"
                " ORDER BY 2 DESC LIMIT ?",
                (" OR ".join(phrases) or '""', MOST_HITS),
            )
        )


def ranked(scores: dict[int, float], may_lend: Callable[[int], bool]) -> list[int]:
    """The hits and their neighbours, the best first."""
    totals: dict[int, float] = defaultdict(float)
    for position, rank in scores.items():
        score = rank**2  # so that a run of weak hits does not outweigh a strong one
        totals[position] += score
        for distance, share in enumerate(NEIGHBOURS if may_lend(position) else (), 1):
            for near in filter(may_lend, (position - distance, position + distance)):
                totals[near] += score * share
    return sorted(totals, key=lambda position: -totals[position])
