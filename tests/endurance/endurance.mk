.PHONY: soak fuzz limits

SOAK_CALLS ?= 1000000
FUZZ_SECONDS ?= 60

soak: .venv/installed ## Make SOAK_CALLS calls while faults are injected
	$(BIN)/python -m tests.endurance.soak --calls $(SOAK_CALLS)

fuzz: .venv/installed ## Fuzz each parser for FUZZ_SECONDS
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.endurance.fuzz --seconds $(FUZZ_SECONDS)

# The limits at their default values, which takes minutes and 10,000 descriptors.
limits: .venv/installed ## Go just past each limit, at its default value
	$(BIN)/pytest -q -rP -m '' tests/endurance/test_limits.py
