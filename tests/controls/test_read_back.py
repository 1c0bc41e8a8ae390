import json

import pytest

from tests.controls.scenario import HELD, KEY, replayed
from tests.support.gateway import eventually


def reading(tool="remember", **arguments):
    return {"read_back": {"tool": tool, "arguments": arguments}}


def facts(answer):
    return answer.result["_meta"]["mtlsgw/readBack"]


def test_the_observed_state_joins_the_result_and_its_digest_the_record(gateway, scenario):
    rule = reading("inspect", id="{{result:ids.1}}", label="{{argument:who}}/{{result:ids.0}}")
    alice = scenario.open({"echo": rule}, backend={"prefix": "p_"})
    answer = alice.call("p_echo", ids=[7, 8], who="{{result:ids}}")
    written, read = scenario.runs()
    assert read["arguments"] == {"id": 8, "label": "{{result:ids}}/7"}
    assert read["_meta"]["mtlsgw/caller"] == written["_meta"]["mtlsgw/caller"]
    own, added = answer.result["content"]
    assert json.loads(own["text"])["ids"] == [7, 8]
    assert (facts(answer)["tool"], facts(answer)["status"]) == ("p_inspect", "ok")
    assert facts(answer)["observed"]["content"][0]["text"] in added["text"]

    (record,) = gateway.audit(type="result", tool="p_echo")
    assert record["outcome"] == "ok" and len(record["read_back"]["digest"]) == 32
    assert (
        gateway.audit(decision="allowed", tool="p_inspect")[0]["read_back_of"] == record["request"]
    )


@pytest.fixture(scope="module")
def failing(shared_scenario):
    """Each tool's read-back fails in its own way."""
    tools = {
        "echo": reading("log"),
        "inspect": reading("touch"),
        "touch": HELD,
        "progress": reading(value="{{result:id}}"),
        "raw": reading("die"),
        "remember": {"read_back": {"tool": "sleep", "arguments": {"seconds": 60}, "timeout": "1s"}},
    }
    shared_scenario.open(tools)
    return shared_scenario


@pytest.mark.parametrize(
    ("tool", "why"),
    [
        ("echo", "tool_not_allowed"),
        ("inspect", "approval_required"),
        ("progress", "nothing_to_read"),
        ("raw", "outcome_unknown"),
        ("remember", "timeout"),
    ],
)
def test_a_failed_read_back_is_no_failed_write(failing, tool, why):
    answer = failing.gateway.client(tool, tools=[tool, "touch", "die", "sleep"]).call(tool)
    own, added = answer.result["content"]
    assert own["text"] and not answer.result.get("isError") and not answer.reason
    assert (facts(answer)["status"], facts(answer)["reason"]) == ("failed", why)
    assert added["text"].startswith("The call succeeded")
    (record,) = failing.gateway.audit(type="result", tool=tool)
    assert (record["outcome"], record["read_back"]["reason"]) == ("ok", why)
    assert failing.pending() == []


def test_an_earlier_approved_calls_result_is_not_passed_off_as_the_state_now(scenario):
    alice = scenario.open({"echo": reading("sleep", seconds=2), "sleep": HELD})
    id = scenario.approved(alice, "sleep", seconds=2)
    scenario.hang_up_on("sleep", seconds=2)
    eventually(lambda: scenario.show(id)["outcome"] == "ok")
    assert facts(alice.call("echo")).get("reason") == "approval_required"
    assert replayed(alice.call("sleep", seconds=2))


def test_a_repeat_writes_nothing_and_reads_afresh(scenario):
    alice = scenario.open({"*": reading() | {"dedupe": "1h"}})

    def write():
        params = {"name": "echo", "arguments": {}}
        return alice.request("tools/call", params, headers={"idempotency-key": "k"})

    assert facts(write())["observed"]["content"][0]["text"] == "nothing"
    alice.call("remember", {KEY: "other"}, value="changed")
    again = write()
    assert replayed(again) and facts(again)["observed"]["content"][0]["text"] == "changed"
    assert len(again.result["content"]) == 2 and len(scenario.runs("echo")) == 1


def test_a_failed_write_is_not_read_back(scenario):
    line = '{"jsonrpc": "2.0", "id": $ID, "result": {"content": [], "isError": true}}\n'
    assert scenario.open({"raw": reading()}).call("raw", instead=line).result["content"] == []
    assert len(scenario.runs()) == 1


def test_the_reading_tools_redaction_applies(scenario):
    tools = {"echo": reading(value="pin 1234"), "remember": {"redact": {"patterns": [r"\d{4}"]}}}
    answer = scenario.open(tools).call("echo")
    assert facts(answer)["status"] == "ok" and "1234" not in json.dumps(answer.result)


def test_check_names_a_read_back_that_can_never_work(gateway):
    tools = {"echo": reading("missing"), "sleep": reading(), "remember": HELD}
    gateway.configure(backends={"b": gateway.backend(tools=tools)})
    done = gateway.run("check")
    for tool in ("echo", "sleep"):
        assert f"{tool} cannot be read back" in done.stdout + done.stderr


def test_mistakes_in_the_rule_are_named(gateway):
    tools = {"echo": reading(value="{{secret:x}}"), "e*": reading("inspect")}
    gateway.configure(backends={"b": gateway.backend(tools=tools)})
    done = gateway.run("serve")
    assert "tools.echo.read_back: it cannot use {{secret}}" in done.stderr
    assert "read back in different ways" in done.stderr
