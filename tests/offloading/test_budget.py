"""How models share a budget. On a GPU the allocator is real, and without one it is simulated."""

import gc

import pytest
import torch

from ditfuse.offloading import budget
from ditfuse.offloading.tenancy import tenancy_of
from ditfuse.patching.patcher import offload
from ditfuse.patching.reporting import report
from tests.offloading.toy import Toy


class Stage:
    """A pipeline of four toys of 20 blocks. A call needs a block's bytes for each row it has."""

    def __init__(self, device, blocks):
        self.device, width = device, 1024 if device == "cuda" else 96
        self.unit = 16 * width**2 + 2**15
        names = ("text_encoder", "transformer", "controlnet", "vae")
        self.components = {name: Toy(20, width).requires_grad_(False) for name in names}
        for model in self.components.values():
            model.blocks[9].register_forward_hook(lambda block, x, y: self.use(len(y)))
        if device == "cuda":
            torch.nn.Linear(8, 8, device=device)(torch.ones(2, 8, device=device))  # Its workspace.
            gc.collect()  # What an earlier test frees later would count as room.
            torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
        self.before = torch.cuda.memory_reserved() if device == "cuda" else 0
        self.budget = blocks * self.unit + budget.MARGIN
        offload(self, memory=self.budget)
        self.link = tenancy_of(self.components["vae"]).budget.link

    def use(self, blocks):
        if self.device == "cuda":
            torch.empty(blocks * self.unit, dtype=torch.uint8, device="cuda")
        else:
            self.link.use(blocks * self.unit)

    def run(self, *names, rows=2):
        for name in names:
            model = self.components[name]
            model(torch.ones(rows, model.first.in_features))

    def picture(self, rows=2, steps=("transformer",)):
        self.run("text_encoder", "text_encoder")
        self.run(*steps * 4, rows=rows)
        resident = self.resident()
        self.run("vae", rows=3 * rows)
        return resident

    def resident(self):
        cargoes = {name: tenancy_of(own).tenant.cargo for name, own in self.components.items()}
        return {
            name: sum(bool(p.image) for p in own.blocks.values()) for name, own in cargoes.items()
        }

    def peak(self):
        is_real = self.device == "cuda"
        return torch.cuda.max_memory_reserved() - self.before if is_real else self.link.peak


@pytest.fixture
def stage(device, uploads, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(budget, "SEGMENT", 512), monkeypatch.setattr(budget, "MARGIN", 0)
    return lambda blocks: Stage(device, blocks)


def test_the_denoiser_gets_the_room_and_the_plan_follows_the_size(stage):
    stage = stage(20)
    small, large, small_again = (stage.picture(rows) for rows in (1, 5, 1))
    assert small["transformer"] >= 10 and small["text_encoder"] == small["vae"] == 0
    assert 3 <= small["transformer"] - large["transformer"] <= 7
    assert abs(small_again["transformer"] - small["transformer"]) <= 1
    assert 0.7 * stage.budget < stage.peak() <= stage.budget
    counts = report(stage)
    assert counts.budget == stage.budget and "Offloaded within" in str(counts)
    assert (
        f"in {19 - small_again['transformer']} blocks streamed" in counts.offloaded["transformer"]
    )
    assert counts.offloaded["controlnet"] == "it has not run yet"


def test_the_link_works_between_steps_and_uploads_nothing_in_vain(stage, uploads):
    stage = stage(14)
    stage.picture(), stage.picture(), stage.run("text_encoder", "text_encoder", "transformer")
    cargo, counts = tenancy_of(stage.components["transformer"]).tenant.cargo, []
    for _ in range(3):
        uploads.clear()
        stage.run("transformer")
        counts.append(len(uploads))
    streamed = 19 - len(cargo.resident)
    assert counts == [streamed, streamed, streamed - 1] and streamed > 4
    assert set(map(type, stage.components["transformer"].parameters())) == {torch.nn.Parameter}
    assert stage.peak() <= stage.budget


def test_a_controlnet_and_its_denoiser_do_not_push_each_other_out(stage, uploads):
    stage, steps = stage(30), ("controlnet", "transformer")
    stage.run(*steps * 4)
    resident = stage.resident()
    uploads.clear()
    stage.run(*steps * 2)
    assert stage.resident() == resident and min(resident[name] for name in steps) >= 5
    assert len(uploads) == 2 * sum(19 - resident[name] for name in steps)
    assert stage.peak() <= stage.budget


def test_a_second_denoiser_takes_the_room_of_the_first(stage):
    stage = stage(20)
    for _ in range(2):
        stage.run(*["transformer"] * 4)
        first = stage.resident()["transformer"]
        stage.run(*["controlnet"] * 4)
        assert stage.resident()["transformer"] == 0 < first - 1 <= stage.resident()["controlnet"]
    assert stage.peak() <= stage.budget


def test_what_fits_as_a_whole_is_never_uploaded_again(stage, uploads):
    stage = stage(100)
    stage.picture(), stage.picture()
    uploads.clear()
    stage.picture()
    assert uploads == []


def test_activations_that_do_not_fit_get_a_clear_error_and_harm_no_later_call(stage):
    stage = stage(8)
    with pytest.raises(torch.OutOfMemoryError, match=r"too little for this call of vae.*tiling"):
        stage.run("vae", rows=20)
    stage.picture(1)
    assert stage.peak() <= stage.budget
    assert stage.device == "cpu" or torch.cuda.get_per_process_memory_fraction() == 1


def test_what_other_code_leaves_in_the_cache_is_not_taken_for_a_need(stage):
    stage = stage(20)
    stage.run(*["transformer"] * 4)
    resident = stage.resident()
    stage.use(10)
    stage.run(*["transformer"] * 3)
    assert stage.resident() == resident
