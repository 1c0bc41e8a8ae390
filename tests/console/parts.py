"""A gateway that holds calls, and its pages as a plain HTTP client sees them."""

from html.parser import HTMLParser

from pki.grant import Role, parse_selector

MARKUP = "<img src=x onerror=alert(1) id=planted>\"'&amp;{{7*7}}"
MARKED_NAME = "<b id=planted>eve&amp;\"'"  # A name has no slash.
MARKED_TOOL = "<i id=planted>x"
CONSEQUENCE = "The campaign and its history are removed."
GRANTS = {
    "approver": {"approves": (parse_selector("*/*"),)},
    "auditor": {"roles": Role.AUDITOR},
    "admin": {"roles": Role.ADMIN},
    "caller": {"tools": ["*/*"]},
}
PAGES = {
    "approver": "/console/approvals",
    "auditor": "/console/audit",
    "admin": "/console/status",
    "caller": "/console/me",
}


def start(gateway, wait="1ms", **settings):
    rules = {
        "delete": {"access": "destructive", "consequence": CONSEQUENCE, "reversible": False},
        "*x": {"access": "operate"},
    }
    backend = gateway.backend("--tools", f"search,delete,{MARKED_TOOL}", tools=rules)
    return gateway.start(name="prod", backends={"b": backend}, approvals={"wait": wait}, **settings)


def hold(client, tool="delete", **arguments):
    """The address of the preview."""
    answer = client.call(tool, **arguments)
    assert answer.reason == "approval_required", answer
    return f"/console/approvals/{answer.result['_meta']['mtlsgw/approval']}"


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        assert response.headers["content-type"] == "text/html; charset=utf-8", response.text
        self.status, self.headers = response.status_code, response.headers
        self.elements, self._texts = [], []
        self.feed(response.text)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, **dict(attributes)})

    def handle_data(self, data):
        if self.cdata_elem != "style":
            self._texts.append(data)

    @property
    def refreshes(self):
        return bool(self.all(**{"http-equiv": "refresh"}))

    def all(self, **wanted):
        return [each for each in self.elements if wanted.items() <= each.items()]

    def token(self, action):
        (form, *_) = self.all(tag="form", action=action)
        return self.elements[self.elements.index(form) + 1]["value"]


class Visitor:
    def __init__(self, gateway, role, name=None, http2=True, **granted):
        client = gateway.client(name or role, http2=http2, **GRANTS[role] | granted)
        self.http, self.identity = client.http, client.identity

    def get(self, path, headers=None):
        return Page(self.http.get(path, headers=headers, follow_redirects=True))

    def post(self, action, headers=None, **fields):
        return Page(self.http.post(action, data=fields, headers=headers, follow_redirects=True))

    def submit(self, page, action, **fields):
        return self.post(action, token=self.get(page).token(action), **fields)
