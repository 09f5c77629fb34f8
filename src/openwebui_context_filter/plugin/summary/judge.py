"""Whether an answer may replace turns. A refusal, an error or a fragment never does."""

import re

from ..chat.messages import sendable
from ..recall.index import STOP_WORDS, UNSPACED
from ..report import Fallback
from ..routes.answers import Answer
from ..routes.errors import Overflow, failure_of

GOOD_END = re.compile(
    "stop(?:_sequence)?|end(?:_turn)?|eos(?:_token)?|completed?|normal"
)
REFUSED_ENDS = ("content_filter", "error", "refusal", "safety")
THINK_TAG = r"(?:\w+:)?(?:think|thinking|analysis|reasoning|thought)"
THINK_OPEN = re.compile(rf"\s*[<\[◁]{THINK_TAG}[>\]▷]", re.IGNORECASE)
THINK_CLOSE = re.compile(
    rf"(?<![`\"'])[<\[◁]/{THINK_TAG}[>\]▷](?![`\"'])", re.IGNORECASE
)
# A tag that stands between words, or in backticks, is only being talked about.
TOOL_SYNTAX = re.compile(
    r"(?:^|(?<=[.:!。：]))[ \t]*(?:```\w*\s*)?(?![<\[]\w+[>\]] \w+ )"
    r"(?:<[|｜]?\W?(?:\w+:)?(?:tool[_▁ ]?(?:call|use|code)|function|invoke|DSML)"
    r"|<details type=|\[TOOL_CALLS\]|<\|python_tag|<\|(?:channel|start)\|>"
    r"""|\[?\s{0,9}\{\s{0,9}"(?:tool_calls?"|name"[^{]{0,200}"(?:arguments|parameters)"))"""
    r"|(?<!`)<tool_call>\s*\w*\s*[{<]",
    re.IGNORECASE | re.MULTILINE,
)
# Small models copy the tags of the prompt.
SUMMARY_WRAPPER = re.compile(r"\A\s*+<\w{0,9}summary>|</\w{0,9}summary>\s*+\Z")
ERROR_WORD = "(?:error|exception|ошибка|错误|錯誤|エラー|오류|fehler|erreur|erro)"
ERROR_LABEL = re.compile(
    rf"\W*[a-z.]*{ERROR_WORD}\W{{0,3}}(?:[:：\]]|$)", re.IGNORECASE
)
# A summary of a chat about an error may open in these ways too.
ERROR_OPENING = re.compile(
    rf"\W*(?:(?:(?!the |fix|debug)[\w.]+ ){{0,3}}?[\w.]*{ERROR_WORD}"
    r"\W{0,3}(?:[:：\]]|$|(?:code\W{0,3})?\d{3}\b(?! (?-i:[a-z])))"
    r"|(?:HTTP\S* ?)?[45]\d\d\b(?:\W*$|:| (?-i:[A-Z])[a-z ]{2,30}$)|traceback \("
    r"|an? (?:\w+ )?error (?:has )?occurred|error (?:while|during|calling|generating)"
    r"|rate limit (?:exceeded|reached)|too many requests|request (?:failed|timed out)"
    r"|service (?:temporarily )?unavailable|bad gateway|(?:invalid|incorrect) api key"
    r"|something went wrong|you(?: have|['’]ve)? (?:exceeded|reached) your"
    r"|(?:the )?(?:server|model|service) is (?:currently )?(?:busy|overloaded)"
    r"|服务器?繁忙|请求失败)",
    re.IGNORECASE,
)
CHAT_PARTIES = re.compile(
    "the user|assistant|пользовател|ассистент|用户|助手", re.IGNORECASE
)
# A summary is in the third person, so it does not open with an apology or with "I cannot",
# unless in quotation marks.
REFUSAL_OPENING = re.compile(
    r"[^\w\"“«「]*(?:(?:\w+[,，、!] ?){0,2}(?:as an ai|unfortunately,? i"
    r"|i(?:['’]m| am) (?:\w+ )?(?:sorry|afraid|unable|not able|not going|not comfortable)"
    r"|i (?:\w+ )?(?:apologi[sz]e|can['’]?t|cannot|won['’]t|will not|decline)"
    r"|i don['’]t (?:feel|see|have)|sorry|my apologies|apologies(?=[,.!]| for| but)"
    r"|извините|простите|прошу прощения|к сожалению,? я|я не (?:могу|буду)"
    r"|вибачте|на жаль,? я|lo siento|lo lamento|no puedo|(?:je suis )?désolée?"
    r"|je ne (?:peux|suis) pas|(?:es )?tut mir leid|entschuldigung|leider kann ich"
    r"|ich kann (?:\w+ ){0,5}nicht|mi dispiace|non posso|desculpe|sinto muito|não posso"
    r"|przepraszam|nie mogę|üzgünüm|het spijt me|maaf|(?:tôi )?xin lỗi)\b"
    r"|[很非常真]{0,2}抱歉|对不起|對不起|(?:你好，)?我(?:无法|無法|不能)|作为一[个名](?:AI|人工智能)"
    r"|申し訳|すみません|죄송|عذر|آسف|أنا آسف|माफ़|क्षमा|मुझे खेद|ขออภัย)",
    re.IGNORECASE,
)
LATE_REFUSAL = re.compile(
    r"(?:[.,!]|\bbut)\s+I(?: can(?:no|['’])t| won['’]t|(?: am|['’]m) (?:unable|not able) to)"
    r" (?:help|assist|summari[sz]e|provide|comply)"
)
FRAGMENT = re.compile(
    r"\W*(?:ok(?:ay)?|sure|done|understood|none|null|n/a)\W*|.{0,80}[:：]\W*",
    re.IGNORECASE,
)
FEW_STEMS = 8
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
    if len(old) < FEW_STEMS or len(new & old) > 0.15 * len(old):
        return False
    shrunk_to = len(text) / len(earlier)
    if shrunk_to < 0.1:
        # Long material holds most words of any refusal, so it proves nothing here.
        return len(new) < FEW_STEMS or len(new & old) < 0.3 * len(new)
    grounded = len(new & (old | stems(material))) / max(1, len(new))
    return grounded < (0.5 if shrunk_to < 0.6 else 0.2)


def is_refusal(text: str) -> bool:
    if REFUSAL_OPENING.match(text[:200]):
        return True
    late = LATE_REFUSAL.search(text, 0, 400)
    return bool(late and not CHAT_PARTIES.search(text, 0, late.start()))


def is_error_text(text: str) -> bool:
    """Pipes, and some gateways, give an error as the text of a successful answer."""
    if ERROR_LABEL.match(text[:200]):
        return True
    return bool(
        len(text) < 1500 and ERROR_OPENING.match(text) and not CHAT_PARTIES.search(text)
    )


def summary_text(answer: Answer, earlier: str, material: str) -> str:
    text = SUMMARY_WRAPPER.sub("", without_thinking(answer.text))
    text = text.replace("\0", "").strip()
    if answer.finish in REFUSED_ENDS or is_refusal(text):
        raise Fallback("refused")
    if not GOOD_END.fullmatch(answer.finish):
        raise Fallback("cut_off")
    if is_error_text(text):
        failure = failure_of(429 if "429" in text[:40] else 200, {}, text)
        # A chat can make a model write anything, so a limit in its text is not believed.
        raise Overflow() if isinstance(failure, Overflow) else failure
    if not re.search(r"\w", text) or FRAGMENT.fullmatch(text):
        raise Fallback("empty")
    if TOOL_SYNTAX.search(text):
        raise Fallback("tool_syntax")
    if has_lost_the_thread(text, earlier, material):
        raise Fallback("unrelated")
    return sendable(text)
