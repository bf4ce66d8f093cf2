"""What every text encoder must do. Each architecture's test file has subclasses."""

import copy
import functools
import pickle
import sys
from unittest import mock

import accelerate
import pytest
import torch
import transformers
from diffusers.hooks import apply_group_offloading
from torch.utils.checkpoint import checkpoint

from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.reporting import report
from tests.models.rig import on_kernels, tensors_of
from tests.support.bits import assert_same_bits
from tests.support.cuda_autocast import cudas_autocast, mixed_precisions
from tests.support.frames import assert_fewer_frames
from tests.support.tensors import real_strides


def assert_same(stock, twin, least=4, **inputs):
    """Every hidden state, and the logits if there are any."""
    before = report(twin).fused
    with on_kernels():
        due, got = (tensors_of(dict(m(**inputs, output_hidden_states=True))) for m in (stock, twin))
    assert len(due) >= least
    assert_same_bits(got, due)
    assert list(map(real_strides, got)) == list(map(real_strides, due))
    assert report(twin).fused > before


class Contract:
    family = None
    sample = None

    def pair(self, device, dtype=torch.bfloat16, feature=lambda model: None):
        stock = self.sample.small().model(dtype, device)
        twin = patch(copy.deepcopy(stock))
        feature(stock), feature(twin)
        return stock, twin

    @pytest.mark.smoke
    def test_recipes_know_the_installed_code(self):
        assert [recipe.stock_class for recipe in self.family.recipes if recipe.outdated()] == []

    @pytest.mark.essential
    def test_same_bits_and_no_fallback(self, device, dtype):
        stock, twin = self.pair(device, dtype)
        assert_same(stock, twin, **self.sample.inputs(9, device, batch=2))
        assert_same(stock, twin, **self.sample.inputs(1, device))
        assert report(twin).reasons == {}

    @mixed_precisions
    def test_autocast(self, device, weights, products, widens_rms):
        stock, twin = self.pair(device, weights)
        with cudas_autocast(device, products, widens_rms):
            assert_same(stock, twin, **self.sample.inputs(9, device, batch=2))
        assert all("RMSNorm" in reason and weights != products for reason in report(twin).reasons)

    def test_attention_weights(self, device):
        pair = self.pair(device, feature=lambda model: model.set_attn_implementation("eager"))
        assert_same(*pair, **self.sample.inputs(5, device), output_attentions=True)

    @pytest.mark.parametrize("kind", ["sequential", "leaf_level"])
    def test_offloading(self, device, kind):
        def offload(model):
            if kind == "sequential":
                accelerate.cpu_offload(model.cpu(), device)
            else:
                apply_group_offloading(model.cpu(), device, offload_type=kind)

        stock, twin = self.pair(device, feature=offload)
        assert_same(stock, twin, **self.sample.inputs(5, device))
        assert report(twin).reasons == {}

    @pytest.mark.parametrize("part", [0, 1])
    def test_hooks_see_and_change_the_same(self, device, part):
        def hook_every_other(model):
            model.seen = []

            def hook(module, arguments, output):
                if isinstance(output, torch.Tensor):
                    model.seen.append(output.clone())
                    return output * 0.75

            for module in list(model.modules())[part::2]:
                module.register_forward_hook(hook)

        stock, twin = self.pair(device, feature=hook_every_other)
        assert_same(stock, twin, **self.sample.inputs(5, device))
        assert_same_bits(twin.seen, stock.seen)

    def test_a_pickle_works_and_unpatch_leaves_nothing(self, device):
        stock, twin = self.pair(device)
        twin = pickle.loads(pickle.dumps(twin))
        assert_same(stock, twin, **self.sample.inputs(5, device))
        names = [[sorted(vars(m)) for m in model.modules()] for model in (unpatch(twin), stock)]
        assert names[0] == names[1]

    @pytest.mark.gpu
    def test_published_width_with_few_kernels_for_all_lengths(self):
        """PyTorch's order for a mean changes at 2, 4, 8 and 16 rows, and so does the kernel."""
        from ditfuse.runtime.compiler import loaded_kernel

        stock = self.sample.shallow(2).model(torch.bfloat16, "cuda")
        twin = patch(copy.deepcopy(stock))
        for tokens in (1, 2, 4, 8, self.sample.tokens):
            assert_same(stock, twin, **self.sample.inputs(tokens, "cuda"))
        compiled = loaded_kernel.cache_info().misses
        for tokens in (*range(1, 20), 77):
            assert_same(stock, twin, **self.sample.inputs(tokens, "cuda"))
        assert loaded_kernel.cache_info().misses == compiled
        assert report(twin).reasons == {}


class LayersContract(Contract):
    """For those whose whole layers have a recipe."""

    @pytest.mark.cpu_only("it launches nothing")
    @pytest.mark.parametrize("hooked", [False, True])
    def test_a_warm_layer_runs_fewer_python_frames_than_stocks(self, hooked):
        """transformers hooks each layer and each attention once it is asked for hidden states."""
        inputs = self.sample.inputs(8, "cpu") | {"output_hidden_states": hooked}
        assert_fewer_frames(*self.pair("cpu"), inputs)

    @pytest.mark.essential
    def test_a_registered_attention_function_gets_what_stock_gives_it(self, device, monkeypatch):
        table, seen, models = transformers.AttentionInterface._global_mapping, [], self.pair(device)

        def noting(module, *tensors, **options):
            seen.append((module, tensors[:3], options))
            return sys.modules[type(module).__module__].eager_attention_forward(
                module, *tensors, **options
            )

        monkeypatch.setitem(table, "noting", noting)
        for model in models:
            model.config._attn_implementation = "noting"
        assert_same(*models, **self.sample.inputs(5, device))
        assert [own[0] for own in seen] == [
            m for model in models for name, m in model.named_modules() if name.endswith("self_attn")
        ]
        for (_, due, due_options), (_, got, options) in zip(seen, seen[len(seen) // 2 :]):
            assert_same_bits(got, due)
            assert list(map(real_strides, got)) == list(map(real_strides, due))
            assert repr(sorted(options.items())) == repr(sorted(due_options.items()))

    @pytest.mark.essential
    def test_checkpointing_goes_on_in_patched_and_in_stock_models(self, device):
        def checkpoints(model):
            counted = mock.Mock(wraps=functools.partial(checkpoint, use_reentrant=False))
            model._set_gradient_checkpointing(True, counted)
            with torch.enable_grad():
                model.train().requires_grad_()(**self.sample.inputs(5, device))
            return counted.call_count

        stock, twin = self.pair(device)
        assert [checkpoints(stock), checkpoints(twin), checkpoints(unpatch(twin))] == [2] * 3

    @pytest.mark.essential
    def test_a_hook_beside_those_that_collect_states_is_seen(self, device):
        models, inputs = self.pair(device), self.sample.inputs(5, device)
        assert_same(*models, **inputs)
        for model in models:
            attention = next(m for name, m in model.named_modules() if name.endswith("self_attn"))
            attention.register_forward_hook(lambda module, args, y: (y[0] * 0.5, y[1]))
        assert_same(*models, **inputs)
