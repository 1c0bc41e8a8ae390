"""Everything between a listening socket and the ASGI app: TCP, TLS, HTTP/1.1 and HTTP/2.

Each module imports only from the lines below its own:

    server                  listens, accepts connections, limits their number, and drains them
    connection              one connection, from its handshake to its close
    http1, http2            the two protocols
    http2_frames            HTTP/2's frames and header blocks
    asgi, tls, proxy        one request as the app sees it; the handshake; the PROXY header
    wire                    one socket, with its buffers and encryption
    tasks                   cheap ways to start a task and to wait

See docs/internals/transport.md for which parts are Hypercorn's and h2's.
"""
