"""Headless Chromium with a `--p12` identity, in a home folder of its own."""

import json
import os
import shutil
import subprocess

from selenium import webdriver
from selenium.common import WebDriverException
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.support.gateway import PATIENCE

EVERY_RIGHT = ["--approves", "*/*", "--role", "auditor,admin"]
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--hide-scrollbars",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]


def program(name):
    path = shutil.which(name)
    assert path, f"{name} is not on PATH; `make console` installs it"
    return path


def issue_bundle(gateway, name, options, out):
    command = ["issue", name, *options, "--p12", "--out", out, "--json"]
    done = gateway.run(*command, program="mtlsgw-ca")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["p12_password"]


def import_bundle(home, identity, password):
    """As a person would: trust the gateway's CA, and import the bundle."""
    database = home / ".pki" / "nssdb"
    database.mkdir(parents=True)
    for tool, *arguments in (
        ["certutil", "-N", "--empty-password"],
        ["certutil", "-A", "-n", "CA", "-t", "C,,", "-i", identity / "ca.pem"],
        ["pk12util", "-i", identity / "identity.p12", "-W", password],
    ):
        subprocess.run([program(tool), "-d", f"sql:{database}", *arguments], check=True)


class Browser:
    def __init__(self, gateway, home, name, *options):
        self.url, self.identity = gateway.url, home / "identity"
        home.mkdir()
        import_bundle(home, self.identity, issue_bundle(gateway, name, options, self.identity))
        settings = webdriver.ChromeOptions()
        settings.binary_location = program("chromium")
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        for flag in (*FLAGS, *as_root, f"--user-data-dir={home / 'profile'}"):
            settings.add_argument(flag)
        # Stands in for the click in the dialogue that asks which certificate to show.
        choice = {f"{self.url},*": {"setting": {"filters": [{}]}}}
        exceptions = {"content_settings": {"exceptions": {"auto_select_certificate": choice}}}
        settings.add_experimental_option("prefs", {"profile": exceptions})
        settings.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        environment = {"HOME": str(home), "PATH": os.environ["PATH"]}
        service = webdriver.ChromeService(program("chromedriver"), env=environment)
        self.driver = webdriver.Chrome(settings, service)
        self.driver.set_page_load_timeout(PATIENCE)
        self.driver.set_window_size(1200, 900)

    def open(self, path):
        self.driver.get(self.url + path)
        return self

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return [" ".join(text.split()) for text in self.driver.execute_script(script, selector)]

    @property
    def text(self):
        return self.driver.execute_script("return document.body?.innerText ?? ''")

    def leave_by(self, action):
        """Do what leads to another page, and wait for that page."""
        self.driver.execute_script("window.left = true")
        action()
        self.until("return !window.left && document.readyState == 'complete'")

    def follow(self, selector):
        self.leave_by(self.find(selector).click)

    def double_click(self, selector):
        """With answers slow enough that the second click comes before the next page."""
        slow = {"offline": False, "downloadThroughput": -1, "uploadThroughput": -1}
        self.driver.execute_cdp_cmd("Network.enable", {})
        self.driver.execute_cdp_cmd("Network.emulateNetworkConditions", slow | {"latency": 700})
        twice = ActionChains(self.driver).click(self.find(selector)).pause(0.25).click()
        self.leave_by(twice.perform)
        self.driver.execute_cdp_cmd("Network.emulateNetworkConditions", slow | {"latency": 0})

    def until(self, script, *arguments):
        patiently = WebDriverWait(self.driver, PATIENCE, 0.05, [WebDriverException])
        return patiently.until(lambda driver: driver.execute_script(script, *arguments))

    def await_text(self, text):
        self.until("return document.body.innerText.includes(arguments[0])", text)

    def emulate(self, width, height, scheme="light"):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def errors(self):
        """What the content security policy stopped."""
        messages = [entry["message"] for entry in self.driver.get_log("browser")]
        return [message for message in messages if "Content Security Policy" in message]


def launch(gateway, home, name, options):
    browser = Browser(gateway, home, name, *options)
    try:
        yield browser
        assert not browser.errors()
    finally:
        browser.driver.quit()
