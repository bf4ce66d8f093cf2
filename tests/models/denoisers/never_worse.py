"""Whatever stock accepts, a patched model accepts, with the same result. Part of the contract."""

import contextlib
import copy
import dataclasses
import gc
import os
import random
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.patching.skipping import ALL_REVIEWED
from ditfuse.runtime.choice import backend
from tests.models.denoisers import mutations
from tests.models.rig import Rig, assert_same_attention_calls, attentions, on_kernels, tensors_of
from tests.models.training import training
from tests.support.bits import as_on_gpu, assert_same_bits
from tests.support.tensors import real_strides

SEEDS = int(os.environ.get("SEEDS", "4"))


def replica(module):
    """A shallow copy of each module, as `DataParallel` makes them, with its weights negated."""
    twin = module._replicate_for_data_parallel()
    twin._modules = {
        name: None if child is None else replica(child) for name, child in module._modules.items()
    }
    twin._parameters = {name: None if p is None else -p for name, p in module._parameters.items()}
    return twin


def accepts(rig, changes):
    model, inputs = mutations.mutated(rig.stock, rig.inputs, changes)
    # The fast attention kernels do not check that k and v are equally long.
    with contextlib.suppress(Exception), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        # An index past a table's end would ruin the GPU.
        if "timestep_indices" in inputs and inputs["timestep_indices"].is_cuda:
            copy.deepcopy(model).cpu()(**tree_map_only(torch.Tensor, torch.Tensor.cpu, inputs))
        return bool(tensors_of(model(**inputs)))
    return False


class NeverWorseContract:
    variants = ({},)
    """Changes to the configuration that take other ways through the recipes."""

    def with_heads(self, sample, choose):
        return sample.with_config(num_attention_heads=choose([1, 2, 3]))

    def random_case(self, seed, device):
        """A model, its inputs, and the mutations of those that stock turned out to accept."""
        chance = random.Random(f"{self.sample.title} {seed}")
        for _ in range(10):  # Stock refuses some numbers of heads, too.
            sample = self.sample.small().with_config(**chance.choice(self.variants))
            if sample.config.get("zero_cond_t"):
                sample = dataclasses.replace(sample, grid=(2, *sample.grid[1:]))
            dtype = chance.choices(mutations.DTYPES, [4, 4, 2, 1])[0]
            rig = Rig(self.with_heads(sample, chance.choice), device, dtype)
            mutations.cast_inputs_of_linears(rig.stock)
            if accepts(rig, []):
                break
        accepted = []
        for _ in range(40):
            candidate = mutations.draw(chance, rig.stock, rig.inputs)
            accepted += [candidate] * accepts(rig, [*accepted, candidate])
            if len(accepted) == 5:
                return rig, accepted
        pytest.fail("stock accepted too few mutations")

    def assert_random_case(self, rig, accepted, **options):
        results, layouts = [], {}
        for patched in (False, True):
            model, inputs = mutations.mutated(rig.stock, rig.inputs, accepted)
            with mutations.Layouts() as layouts[patched]:
                outputs = tensors_of((patch(model, **options) if patched else model)(**inputs))
            results.append([(y, real_strides(y)) for y in outputs] + mutations.seen_by_hooks(model))
        (expected, expected_strides), (actual, strides) = (zip(*result) for result in results)
        print(rig.dtype, rig.sample.config, *(m.args for m in accepted))
        assert_same_bits(actual, expected)
        assert strides == expected_strides
        assert layouts[True].seen == layouts[False].seen != []
        return report(model)

    @pytest.mark.parametrize("seed", range(SEEDS))
    def test_random_batches_dtypes_heads_and_hooks_on_the_references(self, seed):
        case = self.random_case(seed, "cpu")
        with torch.no_grad(), backend("torch"):
            reasons = self.assert_random_case(*case).reasons
        assert case[0].dtype == torch.float64 or any("set to 'torch'" in r for r in reasons)

    @pytest.mark.filterwarnings("ignore:ditfuse fused nothing")
    @pytest.mark.usefixtures("auto_has_kernels")
    @pytest.mark.parametrize("seed", range(100, 100 + SEEDS // 2))
    def test_random_batches_dtypes_heads_and_hooks_on_the_kernels(self, device, seed):
        case = self.random_case(seed, device)
        with torch.no_grad(), as_on_gpu():  # The interpreter is too slow for the self-check.
            counts = self.assert_random_case(*case, exact=device == "cuda")
        assert case[0].dtype == torch.float64 or counts.fused > 0
        assert not any("differs" in reason for reason in counts.reasons)

    def test_one_timestep_for_two_samples_stays_fused(self, rig):
        one = {rig.sample.time_key: rig.inputs[rig.sample.time_key][:1]}
        if "timestep_indices" in rig.inputs:
            one["timestep_indices"] = 0 * rig.inputs["timestep_indices"]
        if "pooled_projections" in rig.inputs:
            one["pooled_projections"] = rig.inputs["pooled_projections"][:1]
        if rig.inputs.get("guidance") is not None:
            one["guidance"] = rig.inputs["guidance"][:1]
        rig.assert_all_fused(**one)

    def test_a_float64_model_runs_as_stock(self, device):
        rig = Rig(self.sample.small(), device, torch.float64)
        assert_same_bits(rig.run(patch(rig.twin)), rig.run(rig.stock))
        assert any("not of a dtype and rank" in reason for reason in report(rig.twin).reasons)

    def test_a_third_module_in_to_out_is_not_called(self, rig):
        def extend(model):
            for attention in attentions(model):
                if isinstance(getattr(attention, "to_out", None), nn.ModuleList):
                    attention.to_out.append(nn.Tanh())

        rig.enable(extend, "after")
        rig.assert_same()

    @pytest.mark.filterwarnings("ignore:ditfuse leaves")
    @pytest.mark.parametrize("kind", [nn.SiLU, nn.GELU, nn.Dropout, nn.LayerNorm, nn.RMSNorm])
    def test_a_monkeypatched_torch_class_is_called(self, rig, monkeypatch, kind):
        patch(rig.twin)
        forward = kind.forward
        monkeypatch.setattr(kind, "forward", lambda self, x: 0.5 * forward(self, x))
        with torch.no_grad(), backend("torch"):
            assert_same_bits(rig.twin(**rig.inputs), rig.stock(**rig.inputs))
        assert any("set to 'torch'" in reason for reason in report(rig.twin).reasons)

    @pytest.mark.essential
    def test_a_replaced_attention_function_is_called_as_stock_calls_it(self, rig):
        with torch.no_grad(), backend("torch"):
            assert_same_attention_calls(rig.stock, patch(rig.twin), rig.inputs)
        assert any("set to 'torch'" in reason for reason in report(rig.twin).reasons)

    def test_a_shallow_copy_runs_its_own_weights(self, rig):
        rig.stock, rig.twin = replica(rig.stock), replica(patch(rig.twin))
        rig.assert_same()
        assert report(rig.twin).reasons == {}

    def test_it_is_freed_without_the_garbage_collector(self, rig):
        model = copy.deepcopy(rig.stock)
        gc.collect()
        gc.disable()
        try:
            rig.run(patch(model))
            assert report(model).fused > 0
            weights = [weakref.ref(parameter) for parameter in model.parameters()]
            del model
            assert [weight() for weight in weights] == [None] * len(weights)
        finally:
            gc.enable()

    def test_gradients_that_start_in_a_hook(self, rig):
        gradients = []
        for model in (rig.stock, patch(rig.twin)):
            torch.manual_seed(1)
            first = attentions(model.requires_grad_(False))[0]
            to_q = first.to_q if hasattr(first, "to_q") else first.to_query
            down, up = (
                rig.noise(*shape).mul(0.1).requires_grad_()
                for shape in ((to_q.in_features, 2), (2, to_q.out_features))
            )
            to_q.register_forward_hook(lambda _, x, y, down=down, up=up: y + x[0] @ down @ up)
            with training():
                loss = tensors_of(model(**rig.inputs))[0].float().square().mean()
                gradients.append(torch.autograd.grad(loss, (down, up)))
        assert gradients[0][0].any() and report(rig.twin).fused
        assert_same_bits(gradients[1], gradients[0])

    def test_a_frozen_model_is_fused_although_gradients_are_enabled(self, rig):
        with on_kernels(gradients=True), as_on_gpu():
            outputs = [m.requires_grad_(False)(**rig.inputs) for m in (patch(rig.twin), rig.stock)]
        assert_same_bits(*outputs)
        assert report(rig.twin).fused > 0 and report(rig.twin).reasons == {}

    @pytest.mark.filterwarnings("ignore:ditfuse fused nothing")
    @pytest.mark.parametrize("transform", ["jvp", "vmap"])
    def test_torch_func(self, device, transform):
        rig = Rig(self.sample.small(), device, torch.float32)
        x, twin = rig.inputs[rig.sample.latent_key], patch(rig.twin)

        def transformed(model):
            def step(x):
                return tensors_of(model(**rig.inputs | {rig.sample.latent_key: x}))[0]

            with on_kernels(gradients=True), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
                if transform == "jvp":
                    return torch.func.jvp(step, (x,), (x.flip(0),))
                return torch.vmap(step)(torch.stack([x, -x]))

        try:
            expected = transformed(rig.stock)
        except RuntimeError as error:
            pytest.skip(f"stock cannot: {str(error)[:60]}")
        assert_same_bits(transformed(twin), expected)
        assert {"torch.func" in reason for reason in report(rig.twin).reasons} == {True}

    @pytest.mark.long
    @torch._dynamo.config.patch(recompile_limit=32)  # Some blocks know their own number.
    def test_blocks_compile_as_many_graphs_as_stocks(self, device, monkeypatch):
        rig, graphs = Rig(self.sample.small().shallow(10), device), []
        patch(rig.twin)
        for reviewed in ALL_REVIEWED:  # A review that is due while tracing must break no guard.
            monkeypatch.setattr(reviewed, "_checked", [])
            monkeypatch.setattr(reviewed, "sole", reviewed)
        for model in (rig.stock, rig.twin):
            torch.compiler.reset()
            graphs.append([])
            model._repeated_blocks = [recipe.stock_class.__name__ for recipe in self.blocks]
            model.compile_repeated_blocks(
                fullgraph=True, backend=lambda graph, _: graphs[-1].append(graph) or graph
            )
            with torch.no_grad(), backend("torch"):
                model(**rig.inputs)
        assert 0 < len(graphs[1]) <= len(graphs[0])
        assert all("ditfuse" in graph.code for graph in graphs[1])

    def test_with_nothing_to_fuse_no_recipe_runs_and_it_warns_once(self):
        rig, files = Rig(self.sample.small(), "cpu"), set()
        patch(rig.twin)
        with torch.no_grad(), pytest.warns(RuntimeWarning, match="fused nothing.*on cpu") as caught:  # noqa: PT031
            rig.twin(**rig.inputs)
            sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
            try:
                output = rig.twin(**rig.inputs)
            finally:
                sys.setprofile(None)
            assert_same_bits(output, rig.stock(**rig.inputs))
        assert sum("ditfuse" in str(warning.message) for warning in caught) == 1
        ours = {
            file.rpartition("ditfuse/")[2].partition("/")[0] for file in files if "ditfuse/" in file
        }
        assert ours == {"patching", "runtime"}
        assert list(report(rig.twin).reasons.values()) == [2]
