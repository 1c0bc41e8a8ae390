import psutil

from tests.support.gateway import eventually, host_pid


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pid_of(client, tool="inspect"):
    return host_pid(client.call(tool).json["pid"])


def in_flight(gateway, client, seconds=600):
    """A future for a call that the backend has received."""
    before = len(gateway.received())
    future = client.in_background(lambda duplicate: duplicate.call("sleep", seconds=seconds))
    eventually(lambda: len(gateway.received()) > before)
    return future
