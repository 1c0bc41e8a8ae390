"""Which commands are installed once, and what is installed for them."""

import pytest

from mtlsgw.packages.registry import is_login, registry_settings, without_logins
from mtlsgw.packages.spec import fetches_at_each_start, is_local, recognise
from mtlsgw.settings.backend import Backend


def backend(line, **more):
    return Backend(command=tuple(line.split()), **more)


@pytest.mark.parametrize(
    ("line", "packages", "options", "executable", "arguments"),
    [
        ("npx -y @a/b", "@a/b", "", None, ""),
        ("/usr/bin/npx --yes -q a@latest -y --x", "a@latest", "", None, "-y --x"),
        ("npx --registry https://r -- a@^1 x", "a@^1", "--registry=https://r", None, "x"),
        ("npx -p a --package=b@2 run {{home}}", "a b@2", "", "run", "{{home}}"),
        ("npx -y github:me/repo", "github:me/repo", "", None, ""),
        ("npm exec --yes -- a --port 1", "a", "", None, "--port 1"),
        ("npm x a -- --port 1", "a", "", None, "--port 1"),
        ("uvx a-b --zone UTC", "a-b", "", "a-b", "--zone UTC"),
        ("uvx a.b@latest", "a.b@latest", "", "a.b", ""),
        ("uvx -p 3.12 --with c a[x]==1", "a[x]==1", "-p 3.12 --with=c", "a", ""),
        ("uv tool run --from git+https://h/r b -v", "git+https://h/r", "", "b", "-v"),
        ("uvx --from a python -m a", "a", "", "python", "-m a"),
    ],
)
def test_the_usual_spellings(line, packages, options, executable, arguments):
    spec = recognise(backend(line))
    assert (spec.packages, spec.options) == (tuple(packages.split()), tuple(options.split()))
    assert (spec.executable, line.split()[spec.arguments_from :]) == (executable, arguments.split())


@pytest.mark.parametrize(
    "line",
    [
        *("npx", "npx -y", "npx --no a", "npx --yes=false a", "npx -c a", "npx --registry"),
        *("npx ./folder", "npx /srv/a.tgz", "npx a@file:../a", "npx a@{{cert:version}}"),
        *("npm exec a --port 1", "uvx --from . a", "uvx --env-file x a", "uvx python x.py"),
        *("uvx git+https://h/r", "uvx --with ./lib a", "sh -c npx a", "pnpm dlx a", "pipx run a"),
    ],
)
def test_what_is_uncertain_runs_as_it_is_written_with_a_warning(line):
    assert recognise(backend(line)) is None and fetches_at_each_start(backend(line))
    assert not fetches_at_each_start(backend(line, install="off"))


def test_only_what_changes_the_installation_changes_its_key():
    lines = ["npx a", "npx -y a@latest x", "npx --registry=r a", "npx a@1", "uvx a", "uvx -w b a"]
    keys = [recognise(backend(line)).key for line in lines]
    assert len(set(keys[:3])) == 1 and len(set(keys)) == 4


@pytest.mark.parametrize(
    ("line", "pinned", "floats"),
    [
        ("npx @a/b@latest", "@a/b@2", True),
        ("npx a@^1", "a@2", False),
        ("npx me/repo", "me/repo", False),
        ("npx a@npm:b@1", "a@npm:b@1", False),
        ("uvx a[x]", "a[x]==2", True),
        ("uvx a>=1,<3", "a==2", False),
        ("uvx --from git+https://h/r a", "git+https://h/r", False),
    ],
)
def test_asking_for_one_version(line, pinned, floats):
    spec = recognise(backend(line))
    assert (spec.at("2"), spec.floats) == ((pinned,), floats)


def test_a_program_of_the_host_or_of_a_project_is_not_asked_of_a_registry(tmp_path):
    spec, npx = recognise(backend("npx private")), tmp_path / "bin" / "npx"
    (project := tmp_path / "project" / "src").mkdir(parents=True)
    assert not is_local(spec, npx, project)
    (project.parent / "package.json").touch()
    assert is_local(spec, npx, project) and not is_local(spec, npx, None)
    npx.parent.mkdir()
    npx.with_name("private").touch()
    assert is_local(spec, npx, None)


def test_each_installer_gets_only_its_own_logins(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {"HOME": str(tmp_path), "T": "token", "OTHER": "private"})
    (tmp_path / ".npmrc").write_text("\ufeff@a:registry=https://r\n//r/:_authToken=${T}\n")
    (tmp_path / ".netrc").write_text("machine pypi.corp password a\nmachine git password b\n")
    (tmp_path / ".config/pip").mkdir(parents=True)
    (tmp_path / ".config/pip/pip.conf").write_text("[global]\nindex-url = https://pypi.corp/s\n")
    npm = registry_settings(recognise(backend("npx a")), {"KEY": "secret", "npm_config_x": "1"})
    assert npm.env == {"T": "token", "npm_config_x": "1"}
    assert without_logins(npm) == ({"npm_config_x": "1"}, {".npmrc": "@a:registry=https://r\n"})
    uv = registry_settings(spec := recognise(backend("uvx a")), {"UV_CACHE_DIR": "/x"})
    assert uv.env["UV_DEFAULT_INDEX"] == "https://pypi.corp/s" and "UV_CACHE_DIR" not in uv.env
    assert uv.files[".netrc"] == 'machine pypi.corp login "" password "a"\n'
    assert registry_settings(spec, {"UV_INDEX": "https://own"}).env == {"UV_INDEX": "https://own"}
    assert "UV_DEFAULT_INDEX" in registry_settings(spec, {"UV_INDEX_STRATEGY": "first-index"}).env
    assert is_login("UV_INDEX", "https://me:pw@own") and not is_login("DB", "https://me:pw@own")
