import json
import re
import textwrap

import pytest

from harness.workloads import call
from tests.chats import (
    FIXTURES,
    IMAGE,
    TOOL_IMAGES,
    VERSIONS,
    answers,
    block,
    inlet,
    reply,
    result,
    system,
    talk,
    text,
    used,
    user,
)

SAMPLE = (
    '<details type="tool_calls" name="x"><summary>Tool Executed</summary>r</details>'
)
PIPE_CALL = (
    "<details>\n<summary>🔧 Executing Tool: bash</summary>\n\n**Parameters:**\n\n"
    '```json\n{"command": "ls"}\n```\n\n</details>\n\n'
)
PIPE_RESULT = "<details>\n<summary>✅ Tool Result: bash</summary>\n\n```text\n%s\n```\n\n</details>"


async def scrubbed(subject, said):
    return (await inlet(subject, [user("q"), reply(said), user()]))[1]["content"]


@pytest.mark.parametrize("version", VERSIONS)
async def test_history_recorded_from_a_real_host_keeps_only_its_prose(make, version):
    came = json.loads((FIXTURES / f"inlet-{version}.json").read_text(encoding="utf-8"))
    sent = await inlet(make(), came)
    assert [message["role"] for message in sent] == ["user", "assistant"] * 3 + ["user"]
    assert sent[1]["content"] == (
        "I will read both logs.\n\nThe proxy drops one request in four.\n\n"
        "```html\n<details>a sample</details>\n``` MARK-5001"
    )
    assert "read_log(logs/checkout.log, logs/proxy.log)" in sent[0]["content"]
    assert "id=4711" in sent[2]["content"]
    assert not re.search("base64|/orders/|come first", json.dumps(sent))


async def test_blocks_recorded_from_a_real_host_are_removed(make):
    (record,) = json.loads((FIXTURES / "export-0.9.1.json").read_text(encoding="utf-8"))
    saved = record["chat"]["history"]["messages"].values()
    said = next(m["content"] for m in saved if "read_log" in m["content"])
    sent = await inlet(make(), [user("q"), reply(said), user()])
    assert sent[1]["content"].startswith("I will read both logs.\n\nThe proxy drops")
    assert (
        sent[0]["content"]
        == "q\n\n<tools_run>read_log(logs/checkout.log, logs/proxy.log)</tools_run>"
    )


@pytest.mark.parametrize(
    "removed",
    [
        block("a\nb"),
        '<details type="tool_calls" result="a\nb > </details>">…</details>',
        "<details type='tool_calls' done='false'>\n<summary>Executing...</summary>\n</details>",
        '<DETAILS done="true" TYPE="tool_calls">r</DETAILS>',
        '<details type="tool_calls"><details><summary>inner</summary>i</details>r</details>',
        '<details type="reasoning">\r\n<summary>Thought</summary>\r\n&gt; ``` hm</details>',
        '<details type="code_interpreter">\n<summary>Analyzed</summary>\n```py\n1\n```\n</details>',
        '\n<details type="tool_calls" done="true">\n<summary>Tool Executed</summary>\n&quot;cut\n',
        "\n<think>hm\n```</think>",
        "\n<code_interpreter>\n1\n</code_interpreter>\n<code_interpreter_output>1</code_interpreter_output>",
        PIPE_CALL + PIPE_RESULT % "a.txt",
        PIPE_CALL + PIPE_RESULT % "a stray </details> in a file",
        PIPE_CALL + PIPE_RESULT % "# A file\n```sh\nls\n```\nmore",
        "<details><summary>View Result from <b>search</b></summary>r</details>",
        PIPE_CALL + PIPE_RESULT % "<details>\n<summary>never closed</summary>",
        PIPE_RESULT % "<details><summary>a</summary></details></details><details>",
        "<details>\n<summary>🔧 Results for search</summary>\n\n**Output:**\nr\n</details>",
        "<details><summary>Results for web_search</summary>r</details>",
        "<details>\n<summary>Code Execution Result</summary>\n\n```\n1\n```\n```\n2\n```</details>",
        "<details>\n<summary>Thought (7s)</summary>\n\n> hm\n\n</details>",
        "<details><summary>Thought for 3 seconds</summary>hm</details>",
        "<details>\n<summary>🧠 Thoughts</summary>\n\nhm</details>",
        "<details>\n<summary>🛠️ Tool Calls (2 steps)</summary>\n\n"
        + "<details>\n<summary>Step 1: f</summary>\n\n```json\n{}\n```\n</details>\n"
        * 2
        + "</details>",
    ],
)
async def test_every_form_of_block_goes_and_the_prose_around_it_stays(make, removed):
    assert await scrubbed(make(), f"x{removed}y") == "x\n\ny"


@pytest.mark.parametrize(
    "said",
    [
        f"```html\n{SAMPLE}\nTool Executed\n```",
        f"~~~\n{SAMPLE}\n~~~\n",
        f"````md\n```\n{SAMPLE}\n```\n````",
        f"1. So:\r\n   ```\r\n   {SAMPLE}\r\n   ```\r\n",
        f"- ```html\n  {SAMPLE}\n  ```",
        f"Like this:\n\n    {SAMPLE}\n\nDone.",
        "So:\n\n" + textwrap.indent(block("r"), "\t"),
        f"Write `{SAMPLE}` for that.",
        "<details><summary>Results of the survey</summary>Mine.</details>",
        "<details><summary>Results for 2025</summary>Mine.</details>",
        "<details><summary>Thoughts on the plan</summary>Mine.</details>",
        "<details><summary>Tool results explained</summary>Mine.</details>",
        "<details open><summary>Spoiler</summary>\n\n    indented\n</details>\n\n\n",
        "The line Tool Executed means it ran. A <think> tag is closed by </think>.",
    ],
)
async def test_samples_and_an_authors_own_details_stay(make, said):
    assert await scrubbed(make(), said) == said


async def test_an_unclosed_block_or_fence_does_not_swallow_or_shield_what_follows(make):
    unclosed = f'x\n<details type="tool_calls">\ny\n{block("r")}z'
    assert await scrubbed(make(), unclosed) == "x\n\ny\n\nz"
    assert await scrubbed(make(), f"```\nx ` y\n{block('r')}") == "```\nx ` y"


async def test_a_fence_in_a_list_or_a_stray_indent_shields_no_block(make):
    before, after = "1. ```sh\n   ls\n   ```", "```\npwd\n```"
    said = f"{before}\n    {block('r')}\n{after}"
    assert await scrubbed(make(), said) == f"{before}\n\n{after}"


async def test_an_unclosed_tag_in_a_result_takes_no_answer_or_later_block(make):
    answer = "The answer.\n\n<details><summary>Mine</summary>m</details>"
    unclosed = PIPE_RESULT % ("<details>\n" + "bulk " * 9000)
    assert await scrubbed(make(), f"{unclosed}\n{answer}\n{unclosed}") == answer


@pytest.mark.parametrize("name", ["gpt", "mistral-small"])
async def test_a_result_that_no_reply_has_followed_is_sent(make, name):
    step = [*used("unseen " * 900), user("Reminder.")]
    came = [*talk(2), user("task"), *step, *step]
    sent = await inlet(make(), came, name)
    bridge = reply("No written answer was given to this message.")
    assert [message for message in sent if message != bridge] == came
    assert sent.count(bridge) == 2 * (name != "gpt")


async def test_neighbouring_replies_keep_their_images_and_reasoning(make):
    first = reply([{"type": "text", "text": "a"}, IMAGE], reasoning_content="why")
    sent = await inlet(make(), [user(), first, reply("b")])
    assert sent[1] == first | {"content": [{"type": "text", "text": "a\n\nb"}, IMAGE]}


async def test_a_text_part_that_is_no_string_passes(make):
    came = [user([{"type": "text", "text": 5}]), reply(), user([{"text": {"a": 1}}])]
    assert (await make().inlet({"messages": came}))["messages"] == came


async def test_status_lines_go_as_the_valve_lists_them(make):
    said = "a\n  Tool Executed\r\nView Result from `x`\nExecuting...\n[1] busy\nb"
    assert await scrubbed(make(), said) == "a\n[1] busy\nb"
    typed = "\ufeff [1] BUSY \r\n\r\nexecuting*"
    assert await scrubbed(make(status_lines=typed), said) == said.replace(
        "Executing...\n[1] busy\n", ""
    )


async def test_what_a_user_typed_the_system_text_and_the_running_turn_stay(make):
    typed = f"{SAMPLE}\nTool Executed"
    running = [
        user(typed),
        reply(SAMPLE, call("f", {}), reasoning_content="r"),
        result("call_1", "x"),
        TOOL_IMAGES,
    ]
    came = [
        system(typed),
        user([{"type": "text", "text": typed}, IMAGE]),
        reply(),
        *running,
    ]
    assert await inlet(make(), came, tools=[{"x": 1}], metadata={"y": 2}) == came


@pytest.mark.parametrize(
    "came",
    [
        [
            user(),
            reply("", call("f", {}, "a"), call("f", {}, "b")),
            result("a", "r"),
            user(),
        ],
        [user(), result("c9", "r"), reply(), user()],
        [user(), reply(None), user(None), reply([]), user()],
        [user(), reply(block("r")), user()],
        [user("a"), user("b"), user("c")],
        [reply("Hello!"), user()],
        [user(), reply(), reply("voice"), user()],
        [
            user(),
            reply() | {"tool_calls": None},
            user(),
            reply() | {"tool_calls": []},
            user(),
        ],
        [
            user(),
            reply("", call("f", {}, "a"), call("f", {}, "b")),
            result("b", "r"),
            result("z", "r"),
        ],
        [user(), reply("", call("f", {}, "a"))],
        [user(), reply("", call("f", {}, "a")), result("a", "r"), result("a", "again")],
        [user("# AGENTS.md\nrules"), user()],
    ],
)
@pytest.mark.parametrize("keep", [0, 5])
async def test_broken_input_comes_out_valid_with_every_question(make, came, keep):
    sent = await inlet(make(keep_tool_turns=keep), came)
    assert all(
        m["content"] in text(sent) for m in came if m["role"] == "user" and m["content"]
    )


async def test_a_running_turn_in_the_older_function_form_stays(make):
    asked = reply(None, function_call={"name": "f", "arguments": "{}"})
    turn = [user("q"), asked, {"role": "function", "name": "f", "content": "r"}]
    sent = await make().inlet({"messages": [*turn, reply(), *turn]})
    assert sent["messages"] == [user("q\n\n<tools_run>f()</tools_run>"), reply(), *turn]


async def test_calls_that_share_an_id_keep_their_own_results(make):
    calls = call("create", {}, "0"), call("todo", {}, "0"), call("open", {}, "0")
    results = [result("0", f"id={n}") for n in (1, 2, 3)]
    came = [user("q"), reply("", *calls), *results, reply(), user()]
    sent = await inlet(make(keep_tools="todo"), came)
    assert "create(-> id=1) open(-> id=3)" in sent[0]["content"]
    assert sent[1:3] == [reply("", calls[1]), results[1]]


async def test_a_call_through_the_hosts_tool_search_goes_by_its_real_name(make):
    wrapped = used("r", "call_tool", tool_name="read", params='{"path": "p"}')
    came = [user("q"), *wrapped, reply(), user()]
    assert "<tools_run>read(p)<" in text(await inlet(make(), came))
    assert await inlet(make(keep_tools="read"), came) == came


async def test_a_cancelled_loop_keeps_its_question_and_gets_a_plain_sentence(make):
    sent = await inlet(
        make(tool_notes=False), [user("q"), *used("r"), TOOL_IMAGES, *talk(1), user()]
    )
    no_reply = reply("No written answer was given to this message.")
    assert sent == [user("q"), no_reply, *talk(1), user()]


async def test_the_trim_moves_in_steps_and_says_so(make):
    sent = [await inlet(make(), [system(), *talk(n), user()]) for n in range(20, 42)]
    assert [answers(m)[0] for m in sent] == [0] + [10] * 10 + [20] * 10 + [30]
    assert "left out" not in text(sent[0])
    assert all(
        m[0] == system() and "Earlier turns are left out" in m[1]["content"]
        for m in sent[1:]
    )


async def test_instructions_outlive_the_trim_and_shield_nothing(make):
    rules = user("# AGENTS.md\nrules")
    sent = await inlet(make(), [system("a"), rules, *talk(50), system("b"), user()])
    assert sent[:3] == [system("a"), system("b"), rules]
    assert answers(sent) == list(range(30, 50))


async def test_log_lines_have_the_documented_form_and_no_chat_text(make, caplog):
    await inlet(make(), [user("private"), *used("private " * 2000), reply(), user()])
    trigger, strip = caplog.messages
    assert trigger.startswith("[ContextFilter] INFO | trigger | ")
    form = r"\[ContextFilter\] INFO \| tool_strip \| before_tokens=~(\d+) "
    form += r"\| after_tokens=~(\d+) \| deleted_tool_msgs=1\b"
    before, after = map(int, re.match(form, strip).groups())
    assert before > 2000 > 100 > after
    assert "private" not in caplog.text


async def test_an_internal_error_returns_the_body_as_it_came(cf, caplog):
    body = {"messages": [user("private"), reply("", "not a call"), user()]}
    assert await cf.Filter().inlet(body) is body
    assert "internal_error | error=AttributeError" in caplog.text
    assert "private" not in caplog.text


@pytest.mark.parametrize(
    "unit",
    [
        "<details ",
        '<details type="tool_calls">',
        '<details a="',
        "</details>",
        "```\n",
        "```x\n",
        "`",
        "` ",
        "\n<think>",
        " ",
        "\n",
        "a",
        "<|endoftext|>",
        "\ud800",
        "<details><summary>",
        "> ",
    ],
)
async def test_nasty_strings_come_through_valid(make, unit):
    nasty = "x" + unit * (300_000 // len(unit)) + "y"
    sent = await inlet(
        make(), [user(nasty), *used(nasty), reply(nasty), user("last"), *used(nasty)]
    )
    assert user("last") in sent
