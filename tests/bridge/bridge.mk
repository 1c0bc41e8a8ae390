.PHONY: bridge

# Gitea and Ollama come from conda-forge, so this also needs micromamba.
bridge: .venv/installed .tools/bridge/prometheus .tools/bridge/conda/bin/gitea ## Test the bridge packs against real Prometheus, Gitea and Ollama
	$(BIN)/pytest -q -m outside tests/bridge

# Unpacked rather than installed, which would add a user and start a server.
.tools/bridge/prometheus:
	mkdir -p $(@D)
	cd $(@D) && { apt-get download prometheus || { apt-get update -qq && apt-get download prometheus; }; }
	dpkg-deb --fsys-tarfile $(@D)/prometheus_*.deb | tar -x -C $(@D) --strip-components=3 ./usr/bin/prometheus
	rm $(@D)/prometheus_*.deb

.tools/bridge/conda/bin/gitea:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/bridge/conda --channel conda-forge \
	    gitea git 'ollama=*=cpu*'
