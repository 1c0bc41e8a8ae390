"""The bridge's child process. The gateway passes the file's content in the environment."""

import os
import sys
from pathlib import Path

import trio

from mtlsgw.bridge.backend import FILE_VARIABLE, unpack
from mtlsgw.bridge.load import parse_bridge
from mtlsgw.bridge.server import serve

if FILE_VARIABLE not in os.environ:
    sys.exit("only the gateway starts this; run `mtlsgw bridge FILE`")
trio.run(serve, parse_bridge(Path(FILE_VARIABLE), unpack(os.environ[FILE_VARIABLE])).agent)
