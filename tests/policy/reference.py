"""The policy as docs/reference/policy.md states it, written plainly, without the product's code.

Every tool of a world takes the arguments `mode` and `n`.
"""

import itertools
import random
from fnmatch import fnmatchcase

CLASSES = ["read", "write", "operate", "destructive"]
BACKENDS, TOOLS, TAGS = ["a", "b"], ["get", "get_all", "put", "p_get"], ["x", "y"]
NAMES = [b + p + t for b in ("", "b_") for p in ("", "p_") for t in TOOLS]
ARGUMENTS = [
    {**mode, **n}
    for mode, n in itertools.product(
        [{}, *({"mode": mode} for mode in ("r", "w", "other", 1))],
        [{}, *({"n": n} for n in (1, 9, "1", True))],
    )
] + [{"mode": "r", "n": 1, "undeclared": 1}]
ARGUMENT_RULES = {
    "mode": [
        {"enum": ["r", "w"]},
        {"const": "w", "optional": True},
        {"const": "{{cert:mode}}"},
        {"default": "r"},
    ],
    "n": [{"maximum": 5}, {"maximum": 5, "optional": True}],
}


def some(chance, options, most=2):
    return chance.sample(options, chance.randint(0, most))


def maybe(chance, odds=0.4, **fields):
    return {key: value for key, value in fields.items() if chance.random() < odds}


def random_classes(chance):
    return chance.sample(CLASSES, chance.randint(1, 2))


def random_entry(chance):
    def approval():
        return maybe(chance, 0.25, approval=chance.choice(["always", "never"]))

    cases = [
        {"when": {"mode": {"const": mode}}, "access": random_classes(chance), **approval()}
        for mode in some(chance, ["r", "w"])
    ]
    rules = maybe(chance, **{name: chance.choice(each) for name, each in ARGUMENT_RULES.items()})
    parts = {"access": random_classes(chance), "tags": some(chance, TAGS), "cases": cases}
    return maybe(chance, 0.5, arguments=rules, **parts) | approval()


def random_backend(chance):
    patterns = some(chance, ["*", "get*", "*t", *TOOLS], 3)
    return {
        "offers": chance.sample(TOOLS, chance.randint(1, 4)),
        "tools": {pattern: random_entry(chance) for pattern in patterns},
        **maybe(chance, 0.2, prefix="p_", tags=["x"], max_access=chance.sample(CLASSES, 3)),
    }


def random_grant(chance, backends):
    tags = {
        t for b in backends.values() for e in (b, *b["tools"].values()) for t in e.get("tags", [])
    }
    selectors = [*TOOLS, "b_get", "a/*", "*/get*", "b/put", *(f"tag:{tag}" for tag in sorted(tags))]
    return {
        "allow": some(chance, selectors, 4) + ["*/*"] * chance.randint(0, 1),
        "deny": some(chance, selectors, 1),
        **maybe(chance, access=chance.sample(CLASSES, chance.randint(1, 4))),
    }


def random_world(chance: random.Random):
    return {name: random_backend(chance) for name in BACKENDS}


def random_person(chance, backends, most_grants=2):
    grants = [random_grant(chance, backends) for _ in range(chance.randint(1, most_grants))]
    return {"grants": grants, "attributes": maybe(chance, 0.7, mode=chance.choice("rw"))}


def locate(backends, name):
    """Backend, own name, and whether both backends want that name."""
    a, b = ({x.get("prefix", "") + own: own for own in x["offers"]} for x in backends.values())
    if name in a or name in b:
        return ("a", a[name], name in b) if name in a else ("b", b[name], False)
    wanted = name.removeprefix("b_")
    return ("b", b[wanted], False) if wanted in a and wanted in b else None


def selects(selector, backend, own, bare_names, tags):
    if selector.startswith("tag:"):
        return selector[4:] in tags
    return fnmatchcase(f"{backend}/{own}", selector) if "/" in selector else selector in bare_names


def obeys(rule, value, attributes):
    if "maximum" in rule:
        return type(value) is int and value <= rule["maximum"]
    if rule.get("const") == "{{cert:mode}}":
        return value == attributes.get("mode")
    return value in rule.get("enum", [rule.get("const", value)])


def is_granted(backends, person, name, entries):
    backend, own, contested = locate(backends, name)
    prefixed = backends[backend].get("prefix", "") + own
    every_name = [name, own, prefixed, f"{backend}_{prefixed}"]
    tags = {tag for each in (backends[backend], *entries) for tag in each.get("tags", [])}
    return all(
        any(selects(s, backend, own, [] if contested else [name], tags) for s in grant["allow"])
        and not any(selects(s, backend, own, every_name, tags) for s in grant["deny"])
        for grant in person["grants"]
    )


def checked_arguments(entries, sent, attributes):
    rules = [pair for entry in entries for pair in entry.get("arguments", {}).items()]
    arguments = {name: rule["default"] for name, rule in rules if "default" in rule} | sent
    if "undeclared" in sent and (rules or any(entry.get("cases") for entry in entries)):
        return None
    for name, rule in rules:
        if not (
            obeys(rule, arguments[name], attributes) if name in arguments else "optional" in rule
        ):
            return None
    return arguments


def in_effect(entry, arguments):
    met = (c for c in entry.get("cases", []) if c["when"]["mode"]["const"] == arguments.get("mode"))
    return entry | next(met, {})


def is_misaddressed(backend, own):
    prefixed = backend.get("prefix", "") + own
    return prefixed in backend["tools"] and prefixed not in backend["offers"]


def judge(backends, person, name, sent):
    """None for a refusal; else the backend, its own name, the arguments, and whether it is held."""
    if not (place := locate(backends, name)):
        return None
    backend, own, _ = place
    if is_misaddressed(backends[backend], own):
        return None
    entries = [e for pattern, e in backends[backend]["tools"].items() if fnmatchcase(own, pattern)]
    arguments = checked_arguments(entries, sent, person["attributes"])
    if arguments is None or not is_granted(backends, person, name, entries):
        return None
    effective = [in_effect(entry, arguments) for entry in entries]
    needs = {each for entry in effective for each in entry.get("access", [])} or set(CLASSES)
    ceilings = [grant.get("access", CLASSES) for grant in person["grants"]]
    if not all(needs <= set(c) for c in [*ceilings, backends[backend].get("max_access", CLASSES)]):
        return None
    grave = any(
        {"operate", "destructive"} & set(e.get("access", [])) and e.get("approval") != "never"
        for e in effective
    )
    waived = any(entry.get("approval") == "never" for entry in entries)
    held = any(e.get("approval") == "always" for e in effective) or (grave and not waived)
    return backend, own, arguments, held


def listed(backends, person):
    return {name for name in NAMES if any(judge(backends, person, name, a) for a in ARGUMENTS)}
