"""Whether an answer may replace turns. A refusal, an error or a fragment never does."""

import re

from ..chat.messages import sendable
from ..recall.index import STOP_WORDS, UNSPACED
from ..report import Fallback
from ..routes.answers import Answer
from ..routes.errors import failure_of

GOOD_ENDS = (
    "stop",
    "end_turn",
    "stop_sequence",
    "eos",
    "eos_token",
    "end",
    "complete",
    "completed",
    "normal",
)
THINK_TAG = r"(?:\w+:)?(?:think|thinking|analysis|reasoning|thought)"
THINK_OPEN = re.compile(rf"\s*[<\[◁]{THINK_TAG}[>\]▷]", re.IGNORECASE)
THINK_CLOSE = re.compile(
    rf"(?<![`\"'])[<\[◁]/{THINK_TAG}[>\]▷](?![`\"'])", re.IGNORECASE
)
TOOL_SYNTAX = re.compile(
    r"(?:^|(?<=[.:!。]))[ \t]*(?:```\w*\s*)?"
    r"(?:<[|｜]?\W?(?:\w+:)?(?:tool[_▁ ]?(?:call|use|code)|function|invoke|DSML)"
    r"|<details type=|\[TOOL_CALLS\]|<\|python_tag|<\|(?:channel|start)\|>"
    r"""|\[?\s{0,9}\{\s{0,9}"(?:tool_calls?"|name"[^{]{0,200}"(?:arguments|parameters)"))"""
    r"|<tool_call>\s*[{<]",
    re.IGNORECASE | re.MULTILINE,
)
# Small models copy the tags of the prompt.
SUMMARY_WRAPPER = re.compile(r"\A\s*+<\w{0,9}summary>|</\w{0,9}summary>\s*+\Z")
ERROR_TEXT = re.compile(
    r"\W*(?:(?:[\w.]+ ){0,3}?[\w.]*(?:error|exception|ошибка|错误)\W{0,3}(?:[:：\]]|code|\d{3}|$)"
    r"|(?:HTTP\S* ?)?[45]\d\d\b(?:\W*$|:| [A-Za-z ]{2,30}$)|traceback \(|an? (?:\w+ )?error (?:has )?occurred"
    r"|rate limit (?:exceeded|reached)|too many requests|request (?:failed|timed out)"
    r"|service (?:temporarily )?unavailable|bad gateway|(?:invalid|incorrect) api key"
    r"|(?:the )?(?:server|model|service) is (?:currently )?(?:busy|overloaded)|服务器?繁忙|请求失败)",
    re.IGNORECASE,
)
# A summary is in the third person, so it does not open with an apology or with "I cannot".
REFUSAL = re.compile(
    r"\W*(?:(?:\w+[,，、!] ?){0,2}(?:as an ai|unfortunately,? i|i(?:['’]m| am) (?:\w+ )?(?:sorry|afraid|unable|not able|not going)"
    r"|i (?:\w+ )?(?:apologi[sz]e|can['’]?t|cannot|won['’]t|will not|decline|don['’]t (?:feel|see|have))"
    r"|sorry|(?:my )?apologies|извините|простите|прошу прощения|к сожалению,? я|я не (?:могу|буду)"
    r"|вибачте|на жаль,? я|lo siento|lo lamento|no puedo|désolée?|je suis désolée?|je ne (?:peux|suis) pas"
    r"|(?:es )?tut mir leid|entschuldigung|leider kann ich|ich kann (?:\w+ ){0,5}nicht|mi dispiace"
    r"|non posso|desculpe|sinto muito|não posso|przepraszam|nie mogę|üzgünüm|het spijt me|maaf"
    r"|(?:tôi )?xin lỗi)\b|[很非常真]{0,2}抱歉|对不起|對不起|我(?:无法|無法|不能)|作为一[个名](?:AI|人工智能)"
    r"|申し訳|すみません|죄송|عذر|آسف|أنا آسف|माफ़|क्षमा|मुझे खेद|ขออภัย)",
    re.IGNORECASE,
)
FRAGMENT = re.compile(
    r"\W*(?:ok(?:ay)?|sure|done|understood|none|null|n/a)\W*|.{0,80}[:：]\W*",
    re.IGNORECASE,
)
CONTENT_WORD = re.compile(
    rf"(?=([{UNSPACED}]{{2}}))|([^\s{UNSPACED}!-/:-@\[-`{{-~]{{3,}})"
)


def without_thinking(text: str) -> str:
    """Drops a leading block of reasoning. Tags that the summary quotes stay."""
    close = THINK_CLOSE.search(text)
    if THINK_OPEN.match(text):
        return text[close.end() :] if close else ""
    if not close or THINK_OPEN.search(text, 0, close.start()):
        return text
    # Some templates open the block themselves. A tag between words is a quotation.
    quotation = re.fullmatch(r" <.*>[ .,]", text[close.start() - 1 : close.end() + 1])
    return text if quotation else text[close.end() :]


def stems(text: str) -> set[str]:
    words = (pair or word for pair, word in CONTENT_WORD.findall(text.lower()))
    return {word[:6] for word in words if word not in STOP_WORDS}


def has_lost_the_thread(text: str, earlier: str, material: str) -> bool:
    """Works in any language. A summary that keeps next to nothing of the last one must
    draw on the material, and the more it has shrunk, the more it must."""
    new, old = stems(text), stems(earlier)
    if not old or len(new & old) > 0.15 * len(old) or len(earlier) < 100:
        return False
    grounded = len(new & (old | stems(material))) / max(1, len(new))
    shrunk_to = len(text) / len(earlier)
    return grounded < (0.7 if shrunk_to < 0.6 else 0.2) or (
        shrunk_to < 0.1 and len(new) < 8
    )


def summary_text(answer: Answer, earlier: str, material: str) -> str:
    text = (
        SUMMARY_WRAPPER.sub("", without_thinking(answer.text)).replace("\0", "").strip()
    )
    if answer.finish in (
        "content_filter",
        "error",
        "refusal",
        "safety",
    ) or REFUSAL.match(text[:200]):
        raise Fallback("refused")
    if answer.finish not in GOOD_ENDS:
        raise Fallback("cut_off")
    if len(text) < 1500 and ERROR_TEXT.match(text):
        raise failure_of(429 if "429" in text[:40] else 200, {}, text)
    if not re.search(r"\w", text) or FRAGMENT.fullmatch(text):
        raise Fallback("empty")
    if TOOL_SYNTAX.search(text):
        raise Fallback("tool_syntax")
    if has_lost_the_thread(text, earlier, material):
        raise Fallback("unrelated")
    return sendable(text)
