.PHONY: samples

# The samples fetch their servers with npx and uvx, inside the sandbox, as they would for a user.
# The tests of a full disk and of the task limit need root, for an ext4 image and a cgroup.
samples: .venv/installed .tools/samples/installed .tools/node/bin/node .tools/git/bin/git ## Run the real servers' samples; fill a disk and a task limit (needs root)
	(command -v chromium && command -v git && command -v mkfs.ext4) >/dev/null \
	    || (apt-get update && apt-get install -y chromium git e2fsprogs)
	$(BIN)/pytest -q -m outside tests/sandbox

.tools/samples/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet uv
	touch $@

# mcp-server-git needs Git 2.52 or later, and Debian 12 has 2.39.
.tools/git/bin/git:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/git -c conda-forge 'git>=2.52'
