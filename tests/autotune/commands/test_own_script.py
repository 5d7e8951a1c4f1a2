import os
import re
from pathlib import Path

import torch

from tests.trainer.reference import TOLERANCE
from trainer.models.finding import find_model

PAGE = Path(__file__).parents[3] / "docs/reference/python.md"


def _run(worker, script, folder):
    os.chdir(folder)
    exec(script, {})


def test_the_script_in_the_docs_trains_as_one_process_does(supervisor, searched, tmp_path):
    script = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/demo").symlink_to(searched.folder)
    supervisor.call(_run, script, tmp_path, world_size=2, device_type="cpu", log=tmp_path / "log", silence_s=120)

    source = find_model(searched.model)
    model = source.model_class(source.config)
    model.load_state_dict(start := dict(source.start(0, torch.device("cpu"))[1]), strict=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(0)
    for batch in torch.randint(100, (80, 16)).split(4):
        model(input_ids=batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    saved = torch.load(tmp_path / "weights.pt")
    for name, weight in model.named_parameters():
        if weight.ndim > 1:  # A key's bias has no gradient but noise, which Adam makes into whole steps.
            assert (saved[name] - weight).norm() < TOLERANCE * weight.norm() < (start[name] - weight).norm(), name
