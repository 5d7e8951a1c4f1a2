from pathlib import Path

from autotune.commands.options import FOLDER, STORAGE
from trainer.run.config.declare import declare


def dashboard(
    folder: Path = FOLDER,
    port: int = declare(8080, "0 takes a free one.", low=0, high=65535),
    host: str = declare("127.0.0.1", "The address to listen on, with no password."),
    allow_host: tuple[str, ...] = declare((), "Another name to answer to, such as a proxy's.", "none", metavar="NAME"),
    storage: str | None = STORAGE,
) -> None:
    """Follow a search or a run in a browser."""
    from autotune.dashboard.server import open_dashboard

    with open_dashboard(folder, port, storage, host, allow_host) as server:
        print(f"The dashboard is at {server.url} (Ctrl-C ends it).", flush=True)
        if server.waiting:
            print(f"{server.waiting} The dashboard waits for it.", flush=True)
        server.serve_forever()
