"""`Budget`: runs the models of a pipeline within so much of a GPU's memory.

A call whose activations are not known runs lean: with nothing on the device that can leave it, and
under a cap. What it reserves decides how many blocks stay during the next.
"""

import contextlib
import math
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ditfuse.offloading import plan
from ditfuse.offloading.cargo import Cargo
from ditfuse.offloading.link import Link
from ditfuse.offloading.parcel import Parcel, aligned
from ditfuse.offloading.plan import Load, Needs, Workload, in_gib

SEGMENT = 2**21
"""PyTorch reserves memory in multiples of this."""
MARGIN = 2**26
"""Kept free beside a tenth of the activations, for what a pipeline does between its calls."""
_TOLERANCE = 0.05  # A need that changes less keeps the plan.
_IN_A_ROW = 3  # A prompt and a negative prompt are no reason to move the denoiser.

_ALL: "weakref.WeakSet[Budget]" = weakref.WeakSet()


def load_of(trunk: int, blocks: list[int]) -> Load:
    return Load(aligned(trunk, SEGMENT), [aligned(nbytes, SEGMENT) for nbytes in blocks])


@dataclass(eq=False)
class Tenant:
    """One of the models that share a budget."""

    name: str
    cargo: Cargo
    denoises: bool
    needs: Needs = field(default_factory=Needs)
    need: float = math.inf
    """That of its latest call."""
    last_call: int = 0
    in_a_row: int = 0
    last_run: int = 0
    """How many calls in a row it had before those, as a denoiser has for each picture."""
    plan: str = "it has not run yet"
    wants_graphs: bool = False
    """Its latest call has asked to replay its blocks."""

    @property
    def load(self) -> Load:
        cargo = self.cargo
        return load_of(cargo.trunk.nbytes, [own.nbytes for own in cargo.blocks.values()])


class Budget:
    def __init__(self, link: Link, nbytes: int, fixed: dict[int, Tensor]) -> None:
        self.link, self.nbytes = link, nbytes
        self.tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self.fixed = fixed
        """The weights that several models share, which stay on the device."""
        link.empty_cache()
        self._foreign = self._beside_weights()
        """What the process had reserved before, which is not ours to count."""
        self._calls = 0
        self._planned: tuple[object, float] = (None, 0)
        self._standing = 0
        """What was reserved beside the weights when the plan was made."""
        self.may_capture = False
        """All of the running model stays on the device, and there is room for graphs as well."""
        self.has_captured = False
        _ALL.add(self)

    def _held(self) -> int:
        return sum(tenant.cargo.held for tenant in list(self.tenants))

    def _beside_weights(self) -> int:
        held = sum(own._held() for own in list(_ALL) if own.link.device == self.link.device)
        return self.link.reserved() - held

    def _room(self) -> float:
        """For our weights and for activations."""
        self.link.empty_cache()
        self._standing = self._beside_weights()
        self._foreign = min(self._foreign, self._standing)
        room, held = self.nbytes - (self._standing - self._foreign), self._held()
        return held + self.link.room(most=room - held)

    @contextlib.contextmanager
    def running(
        self, tenant: Tenant, call: Workload, extrapolate: bool, at_once: bool
    ) -> Iterator[None]:
        """Makes room for a call of that model, and notes what it has needed."""
        company = self._company(tenant)
        tenant.need = tenant.needs.of(call, extrapolate)
        need = max(own.need for own in company)
        stays = tenant.denoises or tenant.in_a_row >= _IN_A_ROW
        basis = [own.name for own in company], stays, _want_graphs(company)
        planned_basis, planned_need = self._planned
        holds = basis == planned_basis and abs(need - planned_need) <= _TOLERANCE * planned_need
        cap = None
        if not (holds and tenant.needs.is_measured(call)):
            self.plan_anew()
            if (cap := self._make_room(tenant, company, need, stays)) is None:
                self._planned = basis, need
        tenant.wants_graphs = self.has_captured = False
        pressure, before = cap and self.link.pressure(), self._beside_weights()
        try:
            capped = self.link.capped(cap) if cap else contextlib.nullcontext()
            with capped, tenant.cargo.running(at_once, again=tenant.in_a_row < tenant.last_run):
                yield
        except torch.OutOfMemoryError as error:
            self.forget(tenant)
            if cap is None:
                raise
            raise torch.OutOfMemoryError(self._too_small(tenant)) from error
        if self.has_captured:  # What graphs keep is no need of a call. The next plan counts it.
            self.plan_anew()
            return
        after = self._beside_weights()  # What other code has reserved since the plan is no need.
        need = min(after - self._standing, after - before + tenant.need)
        if pressure and pressure != (since := self.link.pressure()):
            need = self.nbytes  # Without the cap, it would have taken more than it has.
            if pressure[1] != since[1]:
                consequence = "A library may have taken another algorithm, with other bits."
                warnings.warn(f"{self._too_small(tenant)} {consequence}", RuntimeWarning, 1)
        tenant.needs.note(call, need)
        tenant.need = tenant.needs.of(call, extrapolate)

    def _too_small(self, tenant: Tenant) -> str:
        return (
            f"{in_gib(self.nbytes)} is too little for this call of {tenant.name}, with only "
            f"{in_gib(tenant.load.least)} of weights on the GPU, and "
            f"{in_gib(self._standing - self._foreign)} of other tensors. It needs more memory, a "
            "smaller picture or batch, or for a VAE enable_tiling()."
        )

    def forget(self, tenant: Tenant) -> None:
        """Its next call runs lean."""
        tenant.needs = Needs()
        self.plan_anew()

    def plan_anew(self) -> None:
        self._planned = (None, 0)

    def _company(self, tenant: Tenant) -> list[Tenant]:
        """The models that must fit together, as a denoiser and its ControlNets must."""
        since, self._calls = tenant.last_call, self._calls + 1
        if since != self._calls - 1:
            tenant.last_run, tenant.in_a_row = tenant.in_a_row, 0
        tenant.in_a_row += 1
        tenant.last_call = self._calls
        return sorted(
            (
                own
                for own in self.tenants
                if own is tenant or (own.denoises and tenant.denoises and own.last_call > since)
            ),
            key=lambda own: own.name,
        )

    def _make_room(
        self, tenant: Tenant, company: list[Tenant], need: float, stays: bool
    ) -> float | None:
        """Gives the cap on reserved memory, if the call has to run lean."""
        others = [own for own in self.tenants if own not in company]
        idle = [own for own in others if not own.cargo.is_running]
        whole = self._room() - sum(own.cargo.held for own in others if own.cargo.is_running)
        room = whole - 1.1 * need - MARGIN
        if sum(own.load.least for own in company) > room:
            company, idle = [tenant], [*idle, *(own for own in company if own is not tenant)]
            idle = [own for own in idle if not own.cargo.is_running]
        loads = [own.load for own in company]
        is_lean = sum(load.least for load in loads) > room
        for_graphs = need + MARGIN if stays and _want_graphs(company) else math.inf
        self.may_capture = sum(load.total for load in loads) + for_graphs <= room
        room -= for_graphs if self.may_capture else 0
        if not (stays or tenant.load.total + sum(own.cargo.held for own in idle) <= room):
            kept = plan.residents(loads, 0)
        else:
            kept = plan.residents(loads, room)
        for own, load, places in zip(company, loads, kept):
            blocks, streams = [*own.cargo.blocks.values()], len(places) < len(load.blocks)
            if not own.cargo.is_running:
                own.cargo.keep(True, [blocks[place] for place in places], slots=streams)
            room -= (
                load.least + sum(load.blocks[place] for place in places) if streams else load.total
            )
        for own in sorted(idle, key=lambda own: (not own.denoises, -own.last_call)):
            room = _keep_within(own, room)
        self.link.empty_cache()
        tenant.plan = _describe(tenant, need)
        return self.link.reserved() - self._held() + whole if is_lean else None


def _want_graphs(company: list[Tenant]) -> bool:
    return any(own.wants_graphs for own in company)


def _keep_within(tenant: Tenant, room: float) -> float:
    """An idle model keeps what fits of what it has on the device. Gives the room then left."""
    cargo, load = tenant.cargo, tenant.load
    blocks = [*zip(cargo.blocks.values(), load.blocks)]
    kept: list[Parcel] = []
    for parcel, nbytes in (
        (cargo.trunk, load.trunk),
        *map(blocks.__getitem__, plan.spread(load.blocks)),
    ):
        if parcel.image and nbytes <= room:
            kept.append(parcel)
            room -= nbytes
    cargo.keep(cargo.trunk in kept, [own for own in kept if own is not cargo.trunk])
    return room


def _describe(tenant: Tenant, need: float) -> str:
    cargo = tenant.cargo
    streamed = [own.nbytes for own in cargo.blocks.values() if own not in cargo.resident]
    total = sum(own.nbytes for own in cargo.parcels)
    homes = [home for own in cargo.parcels for home in own.homes]
    unpinned = sum(home.nbytes for home in homes if not home.pinned)
    facts = [
        f"{in_gib(total - sum(streamed))} resident",
        f"{in_gib(sum(streamed))} in {len(streamed)} blocks streamed",
        "activations being measured" if need == math.inf else f"{in_gib(need)} for activations",
        *[f"{in_gib(unpinned)} not pinned"] * bool(unpinned),
    ]
    return ", ".join(facts)
