"""Everyday chats, played on a real host with its own tools on."""

import random
import re
import uuid

from .openwebui import Chat
from .provider import said
from .workloads import Workload, call

TOPICS = re.findall(
    r"\w+",
    "holidays pensions travel training overtime parking laptops visitors "
    "insurance expenses safety meals",
)
WORDS = re.findall(
    r"\w+",
    "the a our each every new staff manager office request form week month year rule "
    "must may should will be is are was given asked paid kept sent read signed before "
    "after within under for with from to of and or unless because when days hours team",
)
RETRIEVAL = "/api/v1/retrieval/config"


def answer(text):
    return {"role": "assistant", "content": text}


def calling(name, **arguments):
    return answer("") | {"tool_calls": [call(name, arguments, uuid.uuid4().hex[:12])]}


class Scene:
    """One chat. `unseen` counts the texts that the model needed and was not sent, and
    `openers` are the first request of each turn."""

    def __init__(self, host, model="chat", scale=1.0):
        self.host, self.gateway, self.scale = host, host.gateway, scale
        self.chat, self.random = Chat(host, model), random.Random(7)
        self.unseen, self.openers, self.options = 0, [], {"tool_ids": []}

    def prose(self, tokens):
        """About so many tokens, in paragraphs of about a hundred, each on one topic."""

        def paragraph():
            words = [*WORDS, *[self.random.choice(TOPICS)] * 4]
            sentences = (" ".join(self.random.choices(words, k=15)) for _ in range(6))
            return " ".join(f"{sentence.capitalize()}." for sentence in sentences)

        return "\n\n".join(
            paragraph() for _ in range(max(1, round(tokens * self.scale / 100)))
        )

    def ask(self, question, *steps, needs=()):
        """Returns the turn's requests."""
        seen = len(self.gateway.chats)
        self.gateway.script.clear()
        self.gateway.script.extend(steps)
        last = self.chat.send(question, **self.options)
        self.host.settle()
        self.openers.append(self.gateway.chats[seen])
        self.unseen += sum(text not in last.text for text in (question, *needs))
        return self.gateway.chats[seen:]

    def research(self, topic, pages=6, needs=()):
        """A search, a fetch of each page that it finds, and an answer that cites two."""
        texts = {f"/web/{topic}/{n}": self.prose(3400) for n in range(pages)}
        links = [self.gateway.root + path for path in texts]
        self.gateway.pages |= texts
        self.gateway.hits = [
            {"link": link, "title": f"On {topic}, {n}", "snippet": self.prose(80)}
            for n, link in enumerate(links)
        ]
        self.options["features"] = {"web_search": True}
        requests = self.ask(
            f"Find out how other firms handle {topic}.",
            calling("search_web", query=topic),
            *(calling("fetch_url", url=link) for link in links),
            answer(self.prose(400) + " [1][2]"),
            needs=[*needs, *(text[:200] for text in texts.values())],
        )
        tags = (rf'<source id="\d+"[^>]*"{re.escape(link)}"' for link in links)
        self.unseen += sum(not re.search(tag, requests[-1].text) for tag in tags)
        return requests

    def ask_about(self, topics, *needs):
        for topic in topics:
            question = f"What are the rules on {topic}?"
            self.ask(question, answer(self.prose(250)), needs=needs)

    def searching(self):
        """Within this block the host picks passages from files for each question."""
        return self.host.configured(
            RETRIEVAL, f"{RETRIEVAL}/update", BYPASS_EMBEDDING_AND_RETRIEVAL=False
        )


def file(scene):
    """Eight questions on a file of 32k tokens that is sent whole."""
    scene.chat.attach("handbook.txt", handbook := scene.prose(32_000))
    scene.ask_about(TOPICS[:8], handbook)


def retrieval(scene):
    """The same, with passages that the host picks."""
    with scene.searching():
        del scene.chat.attach("handbook.txt", scene.prose(32_000))["context"]
        scene.ask_about(TOPICS[:8], '<source id="1" name')


def research(scene):
    """Three web searches, with six fetched pages each."""
    for topic in TOPICS[:3]:
        scene.research(topic)


def memories(scene):
    """Twelve turns of a user with twelve memories."""
    for topic in TOPICS:
        memory = f"Looks after {topic} at work, and wrote the page on {topic}."
        scene.host.post("/api/v1/memories/add", {"content": memory})
    scene.options["features"] = {"memory": True}
    for topic in TOPICS:
        said_back, needs = answer(scene.prose(1000)), [f"Looks after {topic}"]
        scene.ask(f"Tell me about {topic}.", said_back, needs=needs)
    scene.host.http.delete("/api/v1/memories/delete/user").raise_for_status()


def follow_ups(scene):
    """Six questions on one tool result, which the model asks for again if it is gone."""
    work, table = Workload(), scene.prose(4300)
    work.add_call("read_sheet", {}, table)
    scene.host.set_tools(work)
    scene.options["tool_ids"] = ["work"]

    def step(request):
        is_shown = table in map(said, request.messages)
        return answer(scene.prose(150)) if is_shown else calling("read_sheet", n=0)

    for topic in TOPICS[:6]:
        scene.ask(f"What does the sheet say on {topic}?", step, step, needs=[table])


def drafts(scene):
    """A letter of 2.6k tokens, written out again after each of 18 changes."""
    paragraphs, last = scene.prose(2600).split("\n\n"), ""
    for turn in range(18):
        place = 7 * turn % len(paragraphs)
        paragraphs[place] = scene.prose(1)
        draft = "\n\n".join(paragraphs)
        scene.ask(f"Change {turn}: reword {place}.", answer(draft), needs=[last])
        last = draft


def talk(scene, turns=120, tokens=350, recent=5):
    """A long conversation. The model must see its last five replies."""
    replies = []
    for turn in range(turns):
        question = f"Point {turn}: and what about {TOPICS[turn % len(TOPICS)]}?"
        scene.ask(question, answer(new := scene.prose(tokens)), needs=replies[-recent:])
        replies.append(new)


def brief(scene):
    """Fifteen short turns, all of which the model must see."""
    talk(scene, 15, 170, recent=15)


def late_file(scene):
    """A file of 20k tokens comes in the fifth of ten turns."""
    scene.ask_about(TOPICS[:4])
    scene.chat.attach("handbook.txt", handbook := scene.prose(20_000))
    scene.ask_about(TOPICS[4:10], handbook)


def file_and_web(scene):
    """A file of 20k tokens, and a web search in every other of six turns."""
    scene.chat.attach("handbook.txt", handbook := scene.prose(20_000))
    for topic in TOPICS[:3]:
        scene.research(topic, 3, needs=[handbook])
        scene.ask_about([topic], handbook)


def knowledge(scene):
    """Six questions on a knowledge base of three files that is sent whole."""
    form = {"name": "Rules", "description": "The firm's rules"}
    base = scene.host.post("/api/v1/knowledge/create", form)["id"]
    texts = [scene.prose(6000) for _ in range(3)]
    for number, text in enumerate(texts):
        uploaded = scene.host.upload(f"rules-{number}.txt", text)
        form = {"file_id": uploaded["id"]}
        scene.host.post(f"/api/v1/knowledge/{base}/file/add", form)
    scene.chat.uploads.append({"type": "collection", "id": base, "context": "full"})
    scene.ask_about(TOPICS[:6], *texts)


def two_models(scene):
    """Eight questions on a file of 20k tokens, to two models in turn."""
    scene.chat.attach("handbook.txt", handbook := scene.prose(20_000))
    models = [scene.chat.model, f"{scene.chat.model}-2"]
    for turn, topic in enumerate(TOPICS[:8]):
        scene.chat.model = models[turn % 2]
        scene.ask_about([topic], handbook)


EVERYDAY = [file, retrieval, research, memories, follow_ups, drafts, talk, brief]
SCENES = {
    play.__name__: play
    for play in (*EVERYDAY, late_file, file_and_web, knowledge, two_models)
}
