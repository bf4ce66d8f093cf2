"""What every family must do. Each family's test file has a subclass."""

import contextlib
import copy
import dataclasses
import inspect
import operator
import pickle
from types import MappingProxyType

import accelerate
import diffusers
import pytest
import torch
from diffusers.hooks import apply_first_block_cache, apply_group_offloading
from diffusers.models import attention_dispatch
from diffusers.models.cache_utils import CacheMixin
from peft import LoraConfig, get_peft_model_state_dict
from peft.utils.hotswap import hotswap_adapter_from_state_dict

from ditfuse.cli.demo import on_random_weights
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.reporting import report
from ditfuse.patching.search import members
from ditfuse.runtime.choice import backend
from ditfuse.samples.linears import as_float8, block_linears
from tests.models.denoisers.never_worse import NeverWorseContract
from tests.models.denoisers.training import TrainingContract
from tests.models.ranks import run_on_two_ranks
from tests.models.rig import Rig, attentions, on_kernels, tensors_of
from tests.support.bits import assert_same_bits
from tests.support.cuda_autocast import cudas_autocast, mixed_precisions
from tests.support.frames import assert_fewer_frames

either_order = pytest.mark.parametrize(
    "order", [pytest.param("before", marks=pytest.mark.slow), "after"]
)


@contextlib.contextmanager
def forbidding_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def without_foldable_sums(graph, _):
    """A backend that refuses what Inductor may fold into a product, and then round only once."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.nn.functional.linear):
        if node.meta["example_value"].ndim == 2 and node.args[2:] in ((), (None,)):
            assert operator.add not in [user.target for user in node.users]
    return graph


class FamilyContract(NeverWorseContract, TrainingContract):
    family = None
    sample = None
    fuses_whole_model = True  # Whether stock's `fuse_qkv_projections` works.
    left_by_fusing = ()  # The fallbacks that it causes.
    unrouted = ()  # The settings with which the same modules run, whatever the values are.
    cacheable = True  # Whether stock's FirstBlockCache knows its blocks.
    follows_backend = True  # Whether stock's step takes the attention backend that is set.
    reports_a_processor = True  # Otherwise a subclass of stock's processor stays fused.
    capturable = True  # Whether stock's step can be captured in a CUDA graph.
    offloads_by_block = True  # Whether stock's group offloading of whole blocks works.
    compiler = "inductor"  # Or another, if its blocks leave arithmetic that Inductor would change.
    first_grid, other_grids = (4, 4), ((5, 7), (8, 3))  # Sizes that need the same kernels.

    @pytest.fixture
    def rig(self, device):
        return Rig(self.sample.small(), device)

    @property
    def blocks(self):
        return [r for r in self.family.blocks if r.stock_class.__name__.endswith("Block")]

    @pytest.mark.smoke
    def test_recipes_know_the_installed_code(self):
        assert [recipe.stock_class for recipe in self.family.recipes if recipe.outdated()] == []

    @pytest.mark.essential
    def test_the_table_leads_to_each_block_on_its_own(self):
        blocks = [recipe.stock_class for recipe in self.blocks]
        assert [*members(blocks)] == blocks != []

    @pytest.mark.essential
    def test_same_bits_and_no_fallback(self, device, dtype):
        Rig(self.sample.small(), device, dtype).assert_all_fused()

    @pytest.mark.essential
    def test_no_fallback_with_every_weight_cast(self, rig):
        """`from_pretrained`, as the other tests load it, may keep some in fp32."""
        if not rig.stock._keep_in_fp32_modules:
            pytest.skip("it keeps no weight in fp32")
        rig.stock.to(torch.bfloat16)
        rig.assert_all_fused()

    @pytest.mark.parametrize("batch", [1, 2])
    @pytest.mark.essential
    def test_linears_get_stocks_layouts_in_stocks_order(self, device, batch, monkeypatch):
        """A GPU picks its matrix product by layout. Later blocks reuse the first one's views."""
        linear, seen = torch.nn.functional.linear, []

        def recording(x, weight, bias=None):
            strides = [stride for size, stride in zip(x.shape, x.stride()) if size > 1]
            seen.append((x.shape, strides, weight.shape))
            return linear(x, weight, bias)

        monkeypatch.setattr(torch.nn.functional, "linear", recording)
        Rig(self.sample.small().shallow(2), device, batch=batch).assert_all_fused()
        stock, patched = seen[: len(seen) // 2], seen[len(seen) // 2 :]
        assert patched == stock != []

    @pytest.mark.essential
    @pytest.mark.cpu_only("it launches nothing")
    def test_a_warm_block_runs_fewer_python_frames_than_stocks(self):
        rig = Rig(self.sample.small().shallow(2).with_config(**dict(self.unrouted)), "cpu", batch=1)
        assert_fewer_frames(rig.stock, patch(rig.twin), rig.inputs)

    def test_inference_mode(self, rig):
        with torch.inference_mode():
            rig.assert_all_fused()

    def test_the_pytorch_path_has_stocks_bits(self, rig):
        with torch.no_grad(), backend("torch"):
            assert_same_bits(patch(rig.twin)(**rig.inputs), rig.stock(**rig.inputs))
        assert report(rig.twin).fused == 0 < report(rig.twin).fallback

    @pytest.mark.gpu
    @pytest.mark.parametrize("batch", [1, 2])
    def test_published_width(self, batch):
        Rig(self.sample.shallow(2), "cuda", batch=batch).assert_all_fused()

    @pytest.mark.gpu
    def test_a_new_size_compiles_nothing(self, rig):
        from ditfuse.runtime.compiler import loaded_kernel

        sample = dataclasses.replace(
            rig.sample, grid=(rig.sample.grid[0], *self.first_grid), text=16
        )
        patch(rig.twin)
        rig.assert_same(**sample.inputs(rig.stock, rig.dtype, "cuda", batch=1))
        compiled = loaded_kernel.cache_info().misses
        for batch, grid, text in zip((1, 3), self.other_grids, (21, 33)):
            other = dataclasses.replace(sample, grid=(sample.grid[0], *grid), text=text)
            rig.assert_same(**other.inputs(rig.stock, rig.dtype, "cuda", batch))
        assert loaded_kernel.cache_info().misses == compiled

    @pytest.mark.long
    @either_order
    def test_lora_load_scale_swap_unload(self, rig, order):
        if not hasattr(rig.stock, "add_adapter"):
            pytest.skip("stock cannot")
        config = LoraConfig(r=2, target_modules=block_linears(rig.stock), init_lora_weights=False)

        def swap(model):
            weights = {name: -2 * w for name, w in get_peft_model_state_dict(model).items()}
            named = {name.replace(".weight", ".default.weight"): w for name, w in weights.items()}
            hotswap_adapter_from_state_dict(model, named, "default", config)

        rig.enable(lambda model: model.add_adapter(copy.deepcopy(config)), order)
        outputs = [rig.assert_same()]
        for change in (lambda m: m.set_adapters("default", 0.5), swap, lambda m: m.unload_lora()):
            change(rig.stock), change(rig.twin)
            outputs.append(rig.assert_same())
            assert not torch.equal(*outputs[-2:])
        assert report(rig.twin).reasons == {}

    @either_order
    def test_fused_projections(self, rig, order):
        @torch.no_grad()
        def fuse(model):
            if self.fuses_whole_model:
                model.fuse_qkv_projections()
            else:
                attentions(model)[0].fuse_projections()

        rig.enable(fuse, order)
        rig.assert_same()
        assert [reason.partition(", ")[0] for reason in report(rig.twin).reasons] == [
            *self.left_by_fusing
        ]

    @either_order
    def test_attention_backend(self, rig, order, monkeypatch):
        registry, name = (
            attention_dispatch._AttentionBackendRegistry,
            attention_dispatch.AttentionBackendName._NATIVE_MATH,
        )
        monkeypatch.setattr(registry, "_active_backend", registry._active_backend)
        native = registry._backends[attention_dispatch.AttentionBackendName.NATIVE]
        monkeypatch.setitem(registry._backends, name, lambda **arguments: 0.5 * native(**arguments))
        usual, active = tensors_of(rig.run(rig.stock))[0], registry._active_backend
        rig.enable(lambda model: model.set_attention_backend(name.value), order)
        registry._active_backend = active  # So that only the processors' own setting can select it.
        has_backends = hasattr(attentions(rig.stock)[0].processor, "_attention_backend")
        assert torch.equal(rig.assert_same(), usual) != (has_backends and self.follows_backend)

    @either_order
    @pytest.mark.parametrize("kind", ["model", "sequential", "block_level", "leaf_level"])
    def test_offloading_stays_fused(self, rig, order, kind, tmp_path_factory):
        def offload(model):
            if kind == "model":
                accelerate.cpu_offload_with_hook(model.cpu(), rig.device)
            elif kind == "sequential":
                accelerate.cpu_offload(
                    model.cpu(), rig.device, offload_buffers=len(model._parameters) > 0
                )
            else:
                disk = str(tmp_path_factory.mktemp("weights")) if order == "before" else None
                options = {"num_blocks_per_group": 1} if kind == "block_level" else {}
                options |= {
                    "use_stream": rig.device == "cuda" and not disk,
                    "offload_to_disk_path": disk,
                }
                apply_group_offloading(model.cpu(), rig.device, offload_type=kind, **options)

        if kind == "block_level" and not self.offloads_by_block:
            pytest.skip("stock cannot")
        rig.enable(offload, order)
        for _ in range(1 + (rig.device == "cuda")):  # A stream prefetches from the second step on.
            rig.assert_same()
        assert report(rig.twin).reasons == {}

    @either_order
    def test_layerwise_fp8_casting(self, rig, order):
        rig.enable(lambda m: m.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16), order)
        rig.assert_same()
        assert report(rig.twin).reasons == {}

    def test_fp8_linears(self, rig):
        pytest.importorskip("torchao")
        rig.enable(lambda model: as_float8(model, block_linears(model), per_row=True), "after")
        rig.assert_same()
        assert report(rig.twin).reasons == {}

    @either_order
    def test_first_block_cache(self, device, order):
        if not self.cacheable:
            pytest.skip("stock cannot")
        rig = self.cacheable_rig(device)
        config = diffusers.FirstBlockCacheConfig(threshold=10.0)
        rig.enable(lambda model: apply_first_block_cache(model, config), order)
        with (
            CacheMixin.cache_context(rig.stock, "steps"),
            CacheMixin.cache_context(rig.twin, "steps"),
        ):
            rig.assert_same()
            computed = report(rig.twin).fused
            rig.assert_same(**{rig.sample.latent_key: rig.inputs[rig.sample.latent_key] * 1.1})
        assert report(rig.twin).fused < 2 * computed  # The second step skipped blocks.

    @either_order
    def test_hooks_on_every_module_see_and_change_the_same(self, rig, order):
        seen = {}

        def hook_all(model):
            log = seen[model] = {}
            for name, module in model.named_modules():

                def hook(module, arguments, output, name=name):
                    log.setdefault(name, []).extend(tensors_of(output))
                    return (
                        output * 0.75
                        if isinstance(output, torch.Tensor) and output.is_floating_point()
                        else None
                    )

                module.register_forward_hook(hook)

        rig.enable(hook_all, order)
        rig.assert_same()
        assert seen[rig.twin].keys() == seen[rig.stock].keys()
        for name, outputs in seen[rig.stock].items():
            assert_same_bits(seen[rig.twin][name], outputs)
        assert any("has a hook" in reason for reason in report(rig.twin).reasons)

    @either_order
    def test_a_users_processor(self, rig, order):
        def replace(model):
            attention = attentions(model)[0]
            base = type(attention.processor)

            def call(self, attn, hidden_states, *args, **kwargs):
                return base.__call__(self, attn, hidden_states * 0.5, *args, **kwargs)

            call.__signature__ = inspect.signature(base.__call__)
            attention.set_processor(type("Halving", (base,), {"__call__": call})())

        rig.enable(replace, order)
        rig.assert_same()
        named = ["its processor is a Halving" in reason for reason in report(rig.twin).reasons]
        assert named == [True] * self.reports_a_processor

    @mixed_precisions
    def test_autocast(self, device, weights, products, widens_rms):
        self.skip_unless_stock_can(weights, products)
        rig = Rig(self.sample.small(), device, weights)
        with cudas_autocast(device, products, widens_rms):
            rig.assert_all_fused()

    @pytest.mark.long
    @pytest.mark.each_torch
    @either_order
    def test_compiled_blocks_keep_eagers_bits(self, rig, order):
        torch.compiler.reset()
        with torch.no_grad(), backend("auto" if rig.device == "cuda" else "triton"):
            # The model of CUDA's arithmetic cannot be traced: a CPU compares kernels with kernels.
            expected = (rig.stock if rig.device == "cuda" else patch(copy.deepcopy(rig.stock)))(
                **rig.inputs
            )
            if order == "after":
                patch(rig.twin)
            rig.twin._repeated_blocks = [recipe.stock_class.__name__ for recipe in self.blocks]
            compiler = self.compiler if rig.device == "cuda" else without_foldable_sums
            rig.twin.compile_repeated_blocks(fullgraph=True, backend=compiler)
            for _ in range(1 + (rig.device == "cuda")):  # PyTorch computes part of a first step.
                assert_same_bits(patch(rig.twin)(**rig.inputs), expected)
        assert report(rig.twin).fused >= 5
        assert report(rig.twin).reasons == {}

    @pytest.mark.gpu
    def test_a_step_in_a_cuda_graph(self):
        rig = Rig(self.sample.small(), "cuda")
        inputs = rig.inputs | self.without_host_copies(rig)
        if not self.capturable:
            with pytest.raises(RuntimeError, match="synchroniz"), forbidding_syncs():
                rig.run(rig.stock)
            return
        rig.assert_all_fused(**inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), on_kernels():
            output = rig.twin(**inputs)
        inputs[rig.sample.latent_key].normal_()
        graph.replay()
        assert_same_bits(output, rig.run(rig.stock, **inputs))
        assert report(rig.twin).reasons == {}

    def cacheable_rig(self, device):
        """Several blocks, on which stock's FirstBlockCache works."""
        return Rig(self.sample.small().shallow(2), device)

    def without_host_copies(self, rig):
        """Inputs that stock would otherwise make on the host during a step."""
        return {}

    @pytest.mark.parametrize(
        "duplicate",
        [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))],
        ids=["deepcopy", "pickle"],
    )
    def test_a_copy_runs_its_own_weights(self, rig, duplicate):
        original = patch(rig.twin)
        rig.twin = duplicate(original)
        for parameter in original.parameters():
            parameter.data.zero_()
        rig.assert_same()
        assert report(original).fused == 0

    def test_saves_as_a_stock_model(self, rig, tmp_path):
        rig.stock.save_pretrained(tmp_path / "stock")
        patch(rig.twin).save_pretrained(tmp_path / "patched")
        stock, patched = (
            {f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("stock", "patched")
        )
        assert patched == stock != {}

    @pytest.mark.cpu_only("on a GPU it takes the published size")
    def test_the_demo(self, capsys):
        assert on_random_weights(self.sample, steps=2)
        assert self.sample.title in capsys.readouterr().out

    def test_unpatch_leaves_nothing_behind(self, rig):
        def attributes():
            return [sorted(vars(module)) for module in rig.twin.modules()]

        before = attributes()
        assert unpatch(patch(patch(rig.twin))) is rig.twin
        assert attributes() == before


class ContextParallelContract:
    """For the families that diffusers can split across ranks."""

    parallel_inputs = MappingProxyType({})

    @pytest.mark.cpu_only("gloo's all-to-all needs CPU tensors")
    @either_order
    def test_ulysses_on_two_ranks(self, order, tmp_path):
        def on_each_rank(mesh):
            rig = Rig(self.parallel_sample(), "cpu")
            config = diffusers.ContextParallelConfig(ulysses_degree=2, mesh=mesh)
            rig.enable(lambda model: model.enable_parallelism(config=config), order)
            assert attentions(rig.twin)[0].processor._parallel_config is not None
            rig.assert_same(**self.parallel_inputs)
            assert report(rig.twin).reasons == {}

        run_on_two_ranks(on_each_rank, tmp_path)

    def parallel_sample(self):
        return self.sample.small()
