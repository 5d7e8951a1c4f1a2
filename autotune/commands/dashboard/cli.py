from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.commands.options import Storage


def dashboard(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of a search or of a training run.")],
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    host: Annotated[str, Option(help="The address to listen on. The dashboard has no password.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another name to answer to, such as a proxy's. Repeat for more.")
    ] = None,
    storage: Storage = None,
) -> None:
    """Follow a search or a training run in a browser."""
    from autotune.commands.dashboard.command import open_dashboard

    with open_dashboard(folder, port, storage, host, allow_host or ()) as server:
        print(f"The dashboard is at {server.url} (Ctrl-C ends it).", flush=True)
        if server.waiting:
            print(f"{server.waiting} The dashboard waits for it.", flush=True)
        server.serve_forever()
