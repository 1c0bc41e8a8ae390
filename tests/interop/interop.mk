NPM_SERVERS := $(foreach name,everything filesystem memory,@modelcontextprotocol/server-$(name)@2026.8.31)
NPM_CLIENTS := @modelcontextprotocol/sdk@1.32.3 @modelcontextprotocol/client@2.6.0 undici@7
PYPI_SERVERS := mcp-server-time==2026.10.19 mcp-server-git==2026.10.19
GO_SDK := github.com/modelcontextprotocol/go-sdk/mcp@v1.8.0
COPY_JARS := org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies

.PHONY: interop

INTEROP_CLIENTS := .tools/conformance/installed .tools/interop-go/client .tools/interop-java/Client.class
INTEROP_SERVERS := .tools/interop-npm/installed .tools/interop-pypi/installed .tools/git/bin/git

interop: .venv/installed $(INTEROP_CLIENTS) $(INTEROP_SERVERS) ## Test published MCP clients and servers
	$(BIN)/pytest -q -m outside tests/interop

.tools/interop-npm/installed: tests/interop/interop.mk | .tools/node/bin/node
	$(NPM_INSTALL) --prefix $(@D) $(NPM_SERVERS) $(NPM_CLIENTS)
	touch $@

.tools/interop-pypi/installed: tests/interop/interop.mk
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PYPI_SERVERS)
	touch $@

# Where the host lacks a command, it comes from conda-forge. Arguments: the command, its packages.
HOST_OR_CONDA = command -v $(1) >/dev/null || test -x $(@D)/conda/bin/$(1) || \
    micromamba create --quiet --yes --prefix $(CURDIR)/$(@D)/conda -c conda-forge $(2)
IN_TOOL_FOLDER = cd $(@D) && export PATH="$$PWD/conda/bin:$$PATH" &&

.tools/interop-go/client: tests/interop/client.go tests/interop/interop.mk
	mkdir -p $(@D) && cp $< $(@D) && rm -f $(@D)/go.mod $(@D)/go.sum
	$(call HOST_OR_CONDA,go,'go-nocgo>=1.25')
	$(IN_TOOL_FOLDER) go mod init interop && go get $(GO_SDK) && CGO_ENABLED=0 go build -o client client.go

.tools/interop-java/Client.class: tests/interop/Client.java tests/interop/pom.xml
	mkdir -p $(@D) && cp $^ $(@D) && rm -rf $(@D)/lib
	$(call HOST_OR_CONDA,mvn,maven 'openjdk>=17')
	$(IN_TOOL_FOLDER) mvn --quiet --batch-mode $(COPY_JARS) -DoutputDirectory=lib && \
	    ln -sf "$$(command -v java)" java && javac -cp 'lib/*' Client.java
