"""Random grants, catalogs and rules, against the reference model."""

import json
import random
import shutil
import signal

from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw.identity.caller import Caller
from mtlsgw.policy.calls import check_call
from mtlsgw.policy.schema import Validator
from mtlsgw.protocol.refusals import Refused
from pki.grant import Access, parse_flags
from tests.policy import reference
from tests.policy.parts import backend, definition, grant, issue, make_catalog
from tests.support.gateway import let_coverage_save


def as_grant(plain):
    access = parse_flags(Access, plain["access"]) if "access" in plain else None
    return grant(*plain["allow"], deny=plain["deny"], access=access)


def offers(plain):
    return [definition(name, "mode", "n") for name in plain["offers"]]


def attempt(view, name, arguments):
    try:
        tool = view.tool(name)
        verdict = check_call(view.caller, tool, arguments)
    except Refused:
        return None
    return tool.backend, tool.own_name, verdict.arguments, verdict.hold


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(0, 2**32))
def test_decisions_and_lists_agree_with_the_model(seed):
    chance = random.Random(seed)
    world = reference.random_world(chance)
    found = make_catalog(**{name: {**each, "offers": offers(each)} for name, each in world.items()})
    for person in (reference.random_person(chance, world) for _ in range(3)):
        grants = tuple(map(as_grant, person["grants"]))
        view = found.view(Caller(name="alice", grants=grants, attributes=person["attributes"]))
        listed = {t["name"]: Validator(t["inputSchema"], formats=False) for t in view.tools()}
        assert listed.keys() == reference.listed(world, person)
        for name in reference.NAMES:
            for arguments in reference.ARGUMENTS:
                passed = attempt(view, name, arguments)
                assert passed == reference.judge(world, person, name, arguments)
                assert not passed or listed[name].is_valid(arguments)


def test_backends_receive_exactly_the_calls_that_the_model_allows(gateway):
    chance, expected = random.Random(7), {name: [] for name in reference.BACKENDS}
    for _ in range(4):
        world = reference.random_world(chance)
        gateway.start(
            limits={"rate": "100000/s"},
            backends={
                name: backend(gateway, **{**each, "offers": offers(each)}, record=name, shared=True)
                for name, each in world.items()
            },
        )
        for person in (reference.random_person(chance, world, most_grants=1) for _ in range(3)):
            client = issue(gateway, "alice", as_grant(person["grants"][0]), person["attributes"])
            assert set(client.tools()) == reference.listed(world, person)
            for name in reference.NAMES:
                for arguments in chance.sample(reference.ARGUMENTS, 6):
                    verdict = reference.judge(world, person, name, arguments)
                    if verdict and verdict[3]:
                        continue  # It would wait for an approver.
                    assert (client.call(name, **arguments).reason is None) == bool(verdict)
                    if verdict:
                        expected[verdict[0]].append(verdict[1:3])
        let_coverage_save(gateway.process, gateway.process.terminate)
        gateway.stop(signal.SIGKILL)
        shutil.rmtree(gateway.state)  # The next world has no history.
    for name, calls in expected.items():
        received = [(m["params"]["name"], m["params"]["arguments"]) for m in gateway.received(name)]
        assert json.dumps(received) == json.dumps(calls)
        assert len(calls) > 10
