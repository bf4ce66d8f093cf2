"""What every VAE must do. Each architecture's test file has subclasses."""

import copy
import pickle

import accelerate
import pytest
import torch
from diffusers.hooks import apply_group_offloading

from ditfuse.ops.channel import axes
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.reporting import report
from ditfuse.samples.autoencoders import noise
from tests.models.rig import on_kernels, tensors_of
from tests.support.bits import assert_same_bits
from tests.support.cuda_autocast import cudas_autocast, mixed_precisions
from tests.support.tensors import real_strides


def channels_last(x):
    return axes.arranged(x, axes.channels_last(x.dim()))


def run(vae, direction, x):
    with on_kernels():
        result = getattr(vae, direction)(x, return_dict=False)[0]
    return getattr(result, "parameters", result)  # Most encoders give a distribution.


class Pair:
    """A stock VAE and its patched twin."""

    def __init__(self, sample, device, dtype=torch.bfloat16, batch=1, feature=lambda vae: None):
        self.stock = sample.model(dtype, device)
        self.twin = patch(copy.deepcopy(self.stock))
        feature(self.stock), feature(self.twin)
        shapes = {"decode": sample.latent_shape, "encode": sample.pixel_shape}
        self.inputs = {way: noise(shape, dtype, device, batch) for way, shape in shapes.items()}

    def assert_same(self, *directions, layout=torch.Tensor.contiguous):
        for direction in directions or self.inputs:
            x, before = layout(self.inputs[direction]), report(self.twin).fused
            original = x.clone()
            due, got = run(self.stock, direction, x), run(self.twin, direction, x)
            assert due.isfinite().all()
            assert_same_bits([got, x], [due, original])
            assert real_strides(got) == real_strides(due)
            assert report(self.twin).fused > before

    def assert_all_fused(self, *directions, **options):
        self.assert_same(*directions, **options)
        assert report(self.twin).reasons == {}


class BriefContract:
    """Enough for a copy of an architecture, where there is no GPU to spare the time."""

    family = None
    sample = None

    def pair(self, device, **options):
        return Pair(self.sample.small(), device, **options)

    @pytest.mark.smoke
    def test_recipes_know_the_installed_code(self):
        assert [recipe.stock_class for recipe in self.family.recipes if recipe.outdated()] == []

    @pytest.mark.smoke
    def test_same_bits_and_no_fallback_in_bf16(self, device):
        self.pair(device).assert_all_fused()

    @pytest.mark.slow
    def test_a_grey_picture_that_is_expanded_to_its_channels(self, device):
        self.pair(device).assert_same("encode", layout=lambda x: x[:, :1].expand(x.shape))

    @pytest.mark.gpu
    def test_published_width(self, dtype):
        pair = Pair(self.sample, "cuda", dtype)
        for direction, x in pair.inputs.items():
            x = x[..., : x.shape[-2] // 2, : x.shape[-1] // 2] if self.halves(direction) else x
            pair.inputs[direction] = x if x.dim() == 4 else x[:, :, : self.frames[direction]]
        pair.assert_same()
        wide = "channels depends on the size of the GPU"
        assert [reason for reason in report(pair.twin).reasons if wide not in reason] == []

    frames = {"decode": 3, "encode": 9}  # noqa: RUF012

    def halves(self, direction):
        return True


class Contract(BriefContract):
    def enable_small_tiles(self, vae):
        raise NotImplementedError

    @pytest.mark.parametrize("element", [torch.float16, torch.float32], ids=["fp16", "fp32"])
    def test_other_dtypes(self, device, element):
        self.pair(device, dtype=element).assert_all_fused()

    @mixed_precisions
    @pytest.mark.long
    def test_autocast(self, device, weights, products, widens_rms):
        pair = self.pair(device, dtype=weights)
        with cudas_autocast(device, products, widens_rms):
            pair.assert_all_fused()

    def test_a_batch_in_channels_last(self, device):
        self.pair(device, batch=2).assert_all_fused(layout=channels_last)

    def test_channels_last_weights_and_a_strided_input(self, device):
        def convert(vae):
            for parameter in vae.parameters():
                parameter.data = channels_last(parameter) if parameter.dim() > 3 else parameter

        self.pair(device, feature=convert).assert_same(layout=lambda x: x.mT.contiguous().mT)

    @pytest.mark.long
    def test_tiled_and_sliced(self, device):
        def enable(vae):
            vae.enable_slicing()
            self.enable_small_tiles(vae)

        pair = self.pair(device, batch=2, feature=enable)
        pair.assert_all_fused("decode")
        pair.inputs["encode"] = pair.inputs["encode"][:1]
        pair.assert_all_fused("encode")
        tiled = run(pair.stock, "decode", pair.inputs["decode"][:1])
        pair.stock.disable_tiling()
        assert not torch.equal(tiled, run(pair.stock, "decode", pair.inputs["decode"][:1]))

    @pytest.mark.parametrize("kind", ["model", "sequential", "leaf_level"])
    def test_offloading(self, device, kind):
        def offload(vae):
            if kind == "model":
                accelerate.cpu_offload_with_hook(vae.cpu(), device)
            elif kind == "sequential":
                accelerate.cpu_offload(vae.cpu(), device)
            else:
                apply_group_offloading(vae.cpu(), device, offload_type=kind)

        pair, resident = self.pair(device, feature=offload), self.pair(device)
        pair.assert_all_fused("decode"), resident.assert_same("decode")
        assert report(pair.twin).fused >= report(resident.twin).fused

    @pytest.mark.long
    @pytest.mark.parametrize("part", [0, 1, 2])
    @pytest.mark.essential
    def test_hooks_see_stocks_tensors_and_change_the_same(self, device, part):
        def hook_every_third(vae):
            vae.seen = []

            def hook(module, arguments, output):
                tensors = tensors_of([arguments[:1], output])
                vae.seen += [(tensor.clone(), real_strides(tensor)) for tensor in tensors]
                return output * 0.75 if isinstance(output, torch.Tensor) else None

            for module in list(vae.modules())[part::3]:
                module.register_forward_hook(hook)

        pair = self.pair(device, feature=hook_every_third)
        pair.assert_same("encode" if part == 2 else "decode")
        (got, strides), (due, due_strides) = zip(*pair.twin.seen), zip(*pair.stock.seen)
        assert_same_bits(got, due)
        assert strides == due_strides

    @pytest.mark.filterwarnings("ignore:ditfuse fused nothing")
    def test_gradients_are_stocks(self, device):
        pair, gradients = self.pair(device, dtype=torch.float32), []
        for vae in (pair.stock, pair.twin):
            z = pair.inputs["decode"].clone().requires_grad_()
            with (
                on_kernels(gradients=True),
                torch.backends.cudnn.flags(enabled=True, deterministic=True),
                torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
            ):
                gradients.append(vae.requires_grad_(False).decode(z).sample.square().sum())
            assert gradients[-1].requires_grad
        assert_same_bits(*gradients)
        assert list(report(pair.twin).reasons) == [f"{type(vae).__name__}: gradients are needed"]

    def test_weights_stay_copies_work_and_unpatch_leaves_nothing(self, device):
        pair = self.pair(device)
        pair.twin = pickle.loads(pickle.dumps(pair.twin))
        with torch.inference_mode():
            pair.assert_all_fused("decode")
        run(pair.stock, "decode", pair.inputs["decode"])
        got, due = (list(vae.state_dict().values()) for vae in (pair.twin, pair.stock))
        assert_same_bits(got, due)
        assert [w.stride() for w in got] == [w.stride() for w in due]
        names = [
            [sorted(vars(m)) for m in vae.modules()] for vae in (unpatch(pair.twin), pair.stock)
        ]
        assert names[0] == names[1]

    @pytest.mark.gpu
    def test_odd_sizes(self):
        pair = Pair(self.sample.small(), "cuda", batch=self.batch)
        shape = pair.inputs["decode"].shape[1:-2]
        for size in ((self.least, self.least), (self.least, 7), (9, 13)):
            pair.inputs["decode"] = noise((*shape, *size), torch.bfloat16, "cuda", self.batch)
            pair.assert_same("decode")

    least, batch = 1, 3
