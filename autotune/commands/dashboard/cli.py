from typing import Annotated

from typer import Option

from autotune.commands.options import Folder, Storage


def dashboard(
    folder: Folder,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    host: Annotated[str, Option(help="The address to listen on. The dashboard has no password.")] = "127.0.0.1",
    storage: Storage = None,
) -> None:
    """Show the trial history in a browser, live."""
    from autotune.commands.dashboard.command import open_dashboard

    with open_dashboard(folder, port, storage, host) as server:
        print(f"The dashboard is at {server.url} (Ctrl-C ends it).", flush=True)
        server.serve_forever()
