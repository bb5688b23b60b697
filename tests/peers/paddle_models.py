"""Paddle models for the importer's tests, each spelled as the expression that makes it.

An expression gives a layer, or is a function of its inputs x and y.
"""

# ruff: noqa: E501, SIM905 - the table reads best with many cases to a line
import importlib
import random

import numpy as np

# A size of -1 is saved as unknown, and is run at several values.
ROW, LINE, IMAGE, VOLUME = (-1, 6), (-1, 4, 9), (-1, 4, 7, 6), (-1, 4, 5, 4, 6)
TOKENS, MEMORY = (-1, -1, 8), (-1, 3, 8)

# fmt: off
LAYERS = {
    "activations": ([IMAGE], [
        *(f"nn.{name}()" for name in (
            "ReLU ReLU6 GELU SELU Silu Swish Mish Sigmoid LogSigmoid Tanh Tanhshrink Softsign "
            "Hardswish Hardsigmoid Softmax2D RReLU PReLU Identity Dropout2D AlphaDropout").split()),
        "nn.CELU(0.7)", "nn.ELU(0.7)", "nn.SELU(1.5, 2.0)", "nn.LeakyReLU(0.2)", "nn.GELU(True)",
        "nn.Hardtanh(-0.5, 2)", "nn.Hardshrink(0.7)", "nn.Softshrink(0.7)", "nn.Softplus(2, 3)",
        "nn.ThresholdedReLU(0.5, -2.0)", "nn.Softmax(1)", "nn.LogSoftmax(2)", "nn.GLU(1)",
        "nn.Maxout(2)", "nn.Maxout(3, axis=-1)", "nn.PReLU(4)", "nn.PReLU(6, data_format='NHWC')",
        "nn.Dropout(0.3)", "nn.Dropout(0.3, mode='downscale_in_infer')",
        "F.hardsigmoid(x, 0.3, 0.4)",
    ]),
    "rows": ([ROW], ["nn.BatchNorm1D(6)", "nn.PReLU(6)", "nn.GroupNorm(2, 6)"]),
    "fixed sizes": ([(2, 4, 9)], [
        "nn.Fold([4, 4], 2)",
        "nn.Fold([3, 4], 2, [2, 1], [1, 0])", "nn.SpectralNorm([2, 4, 9], 1, 2)",
    ]),
    "lines": ([LINE], [
        "nn.Conv1D(4, 6, 3, 2, 1, groups=2)", "nn.Conv1D(4, 4, 2, padding='SAME', groups=4)",
        "nn.Conv1D(9, 2, 2, padding=[1, 2], dilation=2, data_format='NLC')",
        "nn.Conv1D(4, 2, 3, padding=2, padding_mode='circular')",
        "nn.Conv1DTranspose(4, 2, 3, 2, 1, 1)", "nn.MaxPool1D(2, ceil_mode=True)",
        "nn.AvgPool1D(3, 2, 1, exclusive=False)", "nn.AdaptiveAvgPool1D(4)",
        "nn.AdaptiveMaxPool1D(4)", "nn.LPPool1D(2.0, 3)", "nn.BatchNorm1D(4)",
        "nn.BatchNorm1D(9, data_format='NLC')", "nn.InstanceNorm1D(4)", "nn.GroupNorm(2, 4)",
        "nn.Pad1D([1, 2], 'reflect')", "nn.ZeroPad1D([1, 2], data_format='NLC')",
        "nn.Upsample([13], mode='linear', data_format='NCW')",
        "nn.Upsample([3], mode='linear', align_corners=True, data_format='NWC')",
    ]),
    "images": ([IMAGE], [
        "nn.Conv2D(4, 8, 3, padding=1, groups=4)",
        "nn.Conv2D(4, 2, 3, padding=1, padding_mode='reflect')",
        "nn.Conv2DTranspose(4, 4, 3, 2, groups=4)",
        "F.conv2d_transpose(x, x[:1].transpose([1, 0, 2, 3]), stride=2, output_size=[20, 16])",
        "nn.AdaptiveAvgPool2D([3, 4])", "nn.AdaptiveAvgPool2D(2, 'NHWC')",
        "nn.AdaptiveAvgPool2D([None, 9])", "nn.AdaptiveMaxPool2D([3, 4])",
        "nn.AvgPool2D(2, divisor_override=3)", "nn.LPPool2D(2.0, 3, 2, 1)",
        "nn.LPPool2D(float('inf'), 3, 2, 1, ceil_mode=True)",
        "nn.MaxPool2D(3, 2, 1, return_mask=True)", "nn.AdaptiveMaxPool2D([3, 4], True)",
        "F.max_unpool2d(*F.max_pool2d(x, 2, return_mask=True), 2)",
        "nn.FractionalMaxPool2D(3, random_u=0.3)",
        "nn.FractionalMaxPool2D([3, 2], 2, 0.8, True)",
        "nn.BatchNorm2D(4, epsilon=0.1)", "nn.BatchNorm2D(6, data_format='NHWC')", "nn.BatchNorm(4)",
        "nn.BatchNorm2D(4, weight_attr=False, bias_attr=False)",
        "nn.BatchNorm2D(4, use_global_stats=False)",
        "nn.InstanceNorm2D(4)", "nn.InstanceNorm2D(4, weight_attr=False, bias_attr=False)",
        "nn.GroupNorm(3, 6, data_format='NHWC')", "nn.LayerNorm([7, 6])",
        "nn.LayerNorm(6, weight_attr=False)", "nn.LocalResponseNorm(3, 0.5)",
        "F.normalize(x)", "F.normalize(x, 1, -1)",
        *(f"nn.Pad2D([1, 2, 3, 0], {mode!r}, 1.5, {layout!r})" for layout in ("NCHW", "NHWC")
          for mode in ("constant", "reflect", "replicate", "circular")),
        "F.pad(x, [0, 0, 1, 0, 2, 1, 0, 3], value=2.0)", "nn.ZeroPad2D(1)",
        "nn.UpsamplingNearest2D(scale_factor=2)", "nn.UpsamplingBilinear2D([9, 4])",
        "nn.Upsample([3, 5], mode='area')", "nn.Upsample([9, 5], mode='bicubic')",
        "nn.Upsample(scale_factor=1.7, mode='bicubic', align_corners=True)",
        "F.interpolate(x, p.shape(x)[2:] * 2)", "F.interpolate(x, [p.shape(x)[0] + 3, 5])",
        "F.interpolate(x, scale_factor=p.full([2], 1.5), mode='bilinear')",
        "nn.PixelShuffle(2)", "nn.ChannelShuffle(2)", "nn.ChannelShuffle(3, 'NHWC')",
        "F.pixel_shuffle(x[..., :4], 2, 'NHWC')", "F.pixel_unshuffle(x[:, :, 1:], 3)",
        "F.pixel_unshuffle(x[:, :, 1:], 2, 'NHWC')", "nn.Unfold([2, 3], 2, [1, 0, 2, 1], [2, 1])",
        "nn.Flatten(1, 2)", "nn.Unflatten(1, [2, 2])", "nn.Linear(6, 3)",
    ]),
    "volumes": ([VOLUME], [
        "nn.Conv3D(4, 6, [2, 3, 2], [2, 1, 2], [1, 0, 1], [2, 1, 1], groups=2)",
        "nn.Conv3D(6, 2, 2, 2, 'SAME', data_format='NDHWC')",
        "nn.Conv3DTranspose(4, 6, [2, 3, 2], [2, 1, 3], [1, 0, 1], [1, 0, 2], groups=2)",
        "nn.MaxPool3D(2, 2, ceil_mode=True)", "nn.AvgPool3D(3, 2, 1)",
        "nn.AvgPool3D([2, 3, 2], 2, [0, 1, 1], True, False, data_format='NDHWC')",
        "nn.AdaptiveAvgPool3D([2, 3, 4])", "nn.AdaptiveMaxPool3D([2, 3, 4], True)",
        "F.max_unpool3d(*F.max_pool3d(x, 2, return_mask=True), 2)",
        "nn.FractionalMaxPool3D([2, 3, 4], random_u=0.6, return_mask=True)",
        "nn.BatchNorm3D(4)", "nn.InstanceNorm3D(4)", "nn.Pad3D([1, 2, 0, 1, 2, 0], 'replicate')",
        "nn.Upsample([7, 3, 8], mode='trilinear', data_format='NCDHW')",
        "nn.Upsample(scale_factor=[2, 1.5, 0.5], data_format='NCDHW')",
    ]),
    "arithmetic": ([ROW, ROW], [
        "x + y", "x - y[0]", "x * y", "x / y", "x // y", "x % y", "2 - x * 3", "1 / x", "-x", "x**2",
        "x**3", "x.abs() ** 0.5", "x.abs() ** y", "2**x", "p.scale(x, 2.0, 3.0, False)",
        *(f"p.{name}(x)" for name in (
            "abs exp sin cos tan sinh cosh erf floor ceil round trunc sign square reciprocal expm1 "
            "isnan isinf isfinite zeros_like ones_like assign numel").split()),
        *(f"p.{name}(x.abs())" for name in "sqrt rsqrt log log2 log10 log1p".split()),
        *(f"p.{name}(x, y)" for name in "maximum minimum dot".split()),
        *(f"x.round() {sign} y.round()" for sign in ("<", "<=", ">", ">=", "==", "!=")),
        *(f"(x > 0) {sign} (y > 0)" for sign in "&|^"), "~(x > 0)", "p.logical_not(x.round())",
        *(f"p.logical_{name}(x > 0, y > 0)" for name in ("and", "or", "xor")),
        "p.where(x > y, x, y)", "x.masked_fill(y > 0, float('-inf'))", "x.clip(-0.5, 1)",
        "x.clip(y.min(), y.mean())", "p.scale(x, y.max())", "x.astype('int32').cumsum(0)",
        "x.astype('int32').prod(1)", "x.astype('int32').clip(min=-1)", "x.astype('int32') % 3",
        "p.linalg.norm(x, 'fro', [0, 1])", "x.norm(0, 1)", "p.einsum('bi->i', x)", "F.relu_(x * 2) + x",
        "x.clip(min=0)", "p.add_n([x, y, x])", "x.astype('int32') * 2 + 1", "x.astype('bool')",
        "x.astype('int64') // 2", "x.astype('int64').clip(max=1)", "x.astype('int64') / 2",
        "(x * 2).floor().scale(0.5).round()", "p.full_like(x, 3, 'int64')",
        *(f"x.{name}({arguments})" for name in "sum mean max min prod argmax argmin".split()
          for arguments in ("", "-1, keepdim=True")),
        "x.amax(0)", "x.amin([0, 1])", "(x > 0).sum(1)", "x.astype('int32').sum()", "(x > 0).any(1)",
        "(x > -2).all()", "x.argmax(0, dtype='int32')", "x.cumsum(1)", "x.cumsum()",
        "x.logsumexp(1)", "x.var(1)", "x.std()", "x.norm()", "x.norm(3, 1)", "x.norm(float('inf'), 1)",
        "x @ y.T", "x @ y[0]", "x[0] @ y.T", "x[0] @ y[0]", "p.matmul(x, y, True)",
        "p.matmul(x[0], y, True, True)", "p.bmm(x[:, None], y[..., None])",
        "p.addmm(x[:1].reshape([1, 6]), x.T, y, 0.5, 2.0)", "p.einsum('bi,bj->bji', x, y)",
        "p.einsum('bi,cj->jb', x, y)", "p.einsum('...i,...i', x, y)",
        "F.cross_entropy(x, F.softmax(y), soft_label=True)", "F.cosine_similarity(x, y)",
        "F.cross_entropy(x, y.argmax(1))", "F.mse_loss(x, y)",
        "p.linalg.eigvalsh(x.T @ y)", "p._C_ops.frobenius_norm(x, [1], False, False)", "p.expm1(x * 1e-6) * 1e6",
        "p.log1p(x * 1e-6) * 1e6", "nn.Bilinear(6, 6, 3)",
    ]),
    "everyday": ([ROW], [
        "(x > 0) * (x < 1)", "(x > 0) + (x < 1)", "1 - (x > 0)", "x.abs().astype('uint8') + 254",
        "x.astype('int16') - x.abs().astype('int16')", "x.abs().astype('uint8').argmax(1)",
        *(f"x.astype('int32').{name}()" for name in "isnan isinf isfinite exp expm1".split()),
        *(f"(x * x + 1).astype('int64').{name}() * 0.5" for name in "log log2 log10 log1p".split()),
        "x.astype('int64').mean(1)", "x.astype('int32').T @ x.astype('int32')",
        "x.astype('int64') @ x.sum(0).astype('int64')", "p.mv(x, x.sum(0))",
        "p.matmul(x.sum(0).astype('int32'), x[None].astype('int32'), False, True)",
        "p.matmul(x[:, None].astype('int64'), x[:, None].astype('int64'), True)",
        "F.pad(x[:, None, None], [-1, 2, 0, 0])", "F.pad(x[..., None], [-1, -2], data_format='NLC')",
        *(f"F.pad(x[:, None], [4, -3], {mode!r})" for mode in ("reflect", "replicate", "circular")),
        "p.index_sample(x, x.argmax(1, True))", "x[..., None].reshape([0, -1])", "F.l1_loss(x, x * 2)",
    ]),
    "scalars": ([()], [
        "F.softmax(x)", "F.log_softmax(x)", "F.gelu(x)", "F.prelu(x, p.ones([1]) / 4)", "x[None]",
        *(f"x.{call}" for call in (
            "sum(0) mean(-1) max(0) prod(0) argmax(0) cumsum() cumsum(0) logsumexp() norm() flatten() "
            "squeeze(0) unsqueeze(0) reshape([-1]) tile([2]) expand([2]) flip([]) roll(1) t()").split()),
        "p.stack([x, x])", "p.einsum(',->', x, x)", "assigned(x, ..., 2.0)", "p.meshgrid(x, x)",
    ]),
    "indexing": ([LINE], [
        "x[0]", "x[-1, 1]", "x[:, 1:3, -4:]", "x[..., ::2]", "x[:, ::-1]", "x[:, :, 7:1:-2]",
        "x[:, -1:-9:-3]", "x[:, 2, ::-4]", "x[:, None, :, 0]", "x[:, 3:1]", "x[: p.shape(x)[0] - 1]",
        "x[:, [2, 0, -1]]", "x[:, [0, 1], [3, -2]]", "x[p.arange(p.shape(x)[0]), x[:, :, 0].argmax(1)]",
        "p.strided_slice(x, [2], [20], [-20], [-3])", "p.strided_slice(x, [2], [5], [-1], [-1])",
        "x.reshape([0, -1])", "x.reshape([p.shape(x)[0] * 2, 2, 0])", "x.transpose([2, 0, -2])",
        "x.flatten()", "x.unsqueeze([0, -1])", "x.unsqueeze([2, 0])", "x[:, :1].squeeze([1, 2])",
        "x[:1, :1].squeeze()", "p.concat([x, x * 2], -1)", "p.stack([x, x * 2], 1)", "x.split(3, 2)",
        "x.split([2, -1, 3], -1)", "x.chunk(2, 1)", "x.unbind(1)", "p.unstack(x, -2)",
        "x.tile([2, 1])", "x.tile([2, 1, 1, 2])", "x[:, :1].expand([2, -1, 3, -1])",
        "x[:, :1].expand_as(x)", "x.flip([0, 2])", "x.roll([1, -2], [1, 2])", "x.roll(5)",
        "x.triu(1)", "x.tril(-1)", "x.repeat_interleave(2, 1)", "x.gather(x[0].argmax(0), 1)",
        "x.gather(x[0].argmax(0)[:, None], 1)", "x.gather(x[0, 0].argmax(), 2)",
        "x.index_select(x[0].argmax(1), -1)", "x.take_along_axis(x.argmax(1, True), 1)",
        "x.gather_nd(p.to_tensor([[0, 1], [1, 3]]))", "F.one_hot(x.argmax(1), 4)",
        "F.embedding(x.argmax(1), x[0], 1)", "p.arange(1, p.shape(x)[0] * 3, 2)", "p.eye(3, 4) @ x",
        "p.linspace(0, 1, 9) * x", "p.ones([p.shape(x)[0], 2])", "p.full([2], x.max())",
        "x * p.to_tensor([0.5] * 9)", "p.meshgrid(x[0, 0], x[0, :, 0])", "x.detach()", "p._C_ops.shape(x)",
        "assigned(x, np.s_[:, 1:3], 2.0)", "assigned(x, np.s_[:, 0, ::2], x[:, 1, :5])",
        "assigned(x, np.s_[..., ::-2], x[..., :1])", "assigned(x, np.s_[:, -1], 0)",
        "assigned(x, np.s_[:, None, 1], x[:, :1])", "x[p.shape(x)[0] * 0 - 1]",
        "x[:1, :1].squeeze().sum(0)", "x.gather(x[0].argmax(0) - 4, 1)", "x.take_along_axis(x[:1, :2].argmax(2, True), 2, False)",
    ]),
    "any image": ([(-1, 4, -1, -1)], [
        "nn.Conv2D(4, 2, 2, 2, 'SAME')", "nn.Conv2DTranspose(4, 2, 3, 2)", "nn.Pad2D([1, 2, 0, 1])",
        "nn.MaxPool2D(2, ceil_mode=True)", "nn.AdaptiveAvgPool2D(3)", "nn.PixelShuffle(2)",
        "nn.Upsample(scale_factor=1.5, mode='bilinear')", "nn.GroupNorm(2, 4)", "2**x",
        "x.flatten(2).transpose([0, 2, 1])",
    ]),
    "edges": ([(1, 2, 10, 90)], [
        "F.conv2d(x, x[:, :, :2, :3], padding='SAME', dilation=2)",
        "F.conv2d_transpose(x[:, :1], x[:, :, :2, :3], padding='SAME', dilation=2)",
        *(f"F.interpolate(x / 8, scale_factor={scale}, mode={mode!r})"
          for mode in ("nearest", "bilinear", "bicubic") for scale in ("0.7", "p.full([2], 0.7)")),
        *(f"F.interpolate(x[None] / 8, {size}, mode={mode!r}, data_format='NCDHW')"
          for mode in ("nearest", "trilinear")
          for size in ("[1, 7, 1]", "scale_factor=[1.3, 2, 0.7]", "scale_factor=[2, 1.05, 1.01]")),
        *(f"F.interpolate(x[0] / 8, {size}, mode='linear', data_format='NCW')" for size in ("[1]", "scale_factor=0.7")),
        *(f"p.arange({bounds}, 'int64')" for bounds in ("0, 5, 1.5", "-0.5, 3.7, 1.2", "5, 0, -1.5", "0, 4.5, 1")),
        "p.arange(1, 1.3, 0.1)", "p.arange(0, 2.1, 0.3)", "p.linspace(-10, 74, 78, 'int64')", "p.linspace(2, 3, 1)",
        "F.hardshrink(x.round(), 1.0)", "F.thresholded_relu(x.sqrt())",
        "F.cross_entropy(x[0, 0].clip(min=0).log(), F.relu(x[0, 0]) / 80, soft_label=True)",
        "F.max_unpool2d(*F.max_pool2d(x, 3, 2, return_mask=True), 3, 2, output_size=[10, 90])",
        "F.max_unpool2d(x[..., :9], (x[..., :9] * 9).abs().astype('int32'), 2)",
        "F.max_pool2d(x, 1, 5, ceil_mode=True)", "F.avg_pool2d(x, 1, 5, ceil_mode=True)",
        "F.avg_pool3d(x[None], 1, 5, ceil_mode=True)", "F.lp_pool2d(x, -2, 3, 2, 1)",
    ]),
    "attention": ([TOKENS, MEMORY], [
        "nn.TransformerDecoderLayer(8, 2, 16, normalize_before=True)",
        "nn.Transformer(8, 2, 2, 1, 16, activation='gelu')",
        *(f"F.scaled_dot_product_attention(*(t.reshape([0, 0, 2, 4]) for t in {inputs}), {more})"
          for inputs, more in [("(x, x, x)", "is_causal=True"), ("(x, y, y)", "y[0, :, 0]")]),
    ]),
}
LONG_LAYERS = {
    "scatters and sorts": ([ROW, ROW], [
        *(f"p.{name}(x / 9)" for name in "asin acos atan asinh atanh".split()), "p.acosh(x.abs() + 1)",
        "p.atan2(x, y)", *(f"x.astype('int32') {sign} y.astype('int32')" for sign in "&|^"),
        "~x.astype('int64')", "x.astype('int32') << y.abs().astype('int32')",
        "(x * 9).astype('int64') >> y.abs().astype('int64')", "x.topk(2)", "x.topk(1, 0, False)",
        "x.round().argsort(descending=True, stable=True)", "x.sort(0)", "x.sum().topk(1)",
        "x.put_along_axis(y.argmax(1, True), 1.0, 1)",
        "x.put_along_axis((y > 0).astype('int64'), y, 1, 'mul', False, False)",
        "p.scatter(x, (y[:, 0] > 0).astype('int64'), y)",
        "p.scatter(x, (y[:, 0] > 0).astype('int64'), y, False)",
        "p.scatter_nd_add(x, (y[:, :2] > 0).astype('int64'), y[:, 2])",
        "x.index_put([y.argmax(0), x.argmax(1)[:1]], y[0], True)", "assigned(x, y > 0, 2.0)",
        "p._C_ops.index_put(x, [y[:, 0] == y[:, 0].max()], y[:1], False)",
        "F.grid_sample(x.reshape([-1, 1, 2, 3]), F.affine_grid(y.reshape([-1, 2, 3]) / 3, [p.shape(x)[0], 1, 4, 5], False), padding_mode='border')",
    ]),
    "recurrent": ([(-1, -1, 3)], [
        "nn.LSTM(3, 4, 2, 'bidirect', dropout=0.5)", "nn.GRU(3, 4, time_major=True)",
        "nn.SimpleRNN(3, 4, activation='relu')",
    ]),
}
# fmt: on


def random_layers(seed):
    """For inputs of RANDOM, in which either end can be the channels."""
    rng = random.Random(seed)
    pick = rng.choice

    def some(count, low, high):
        return [rng.randint(low, high) for _ in range(count)]

    def window(most, least=2, named=("SAME", "VALID")):
        padding = pick([*named, some(rank, 0, most), some(2 * rank, 0, most)])
        return f"{some(rank, least, 3)}, {some(rank, 1, 2)}, {padding!r}, data_format={layout()}"

    def pool():
        # Paddle refuses VALID with ceil_mode, and under 3 a window could hold only padding.
        return f"{window(1, 3, ['SAME'])}, ceil_mode=True" if flag() else window(1)

    def layout():
        return repr(pick([f"NC{'DHW'[-rank:]}", f"N{'DHW'[-rank:]}C"]))

    def flag():
        return pick([False, True])

    rank = 2 + seed % 2
    for _ in range(4):
        for name in (f"Conv{rank}D", f"Conv{rank}DTranspose"):
            more = f"dilation={some(rank, 1, 2)}, groups={pick([1, 2, 6])}"
            yield f"nn.{name}(6, {pick([6, 12])}, {window(2)}, {more})"
        yield f"nn.MaxPool{rank}D({pool()})"
        yield f"nn.AvgPool{rank}D({pool()}, exclusive={flag()})"
        scales = [pick([0.4, 0.75, 1.0, 1.3, 2.5]) for _ in range(rank)]
        for mode in ("nearest", "bilinear", "bicubic") if rank == 2 else ("nearest", "trilinear"):
            size = pick([f"{some(rank, 1, 11)}", f"scale_factor={scales}"])
            align = f"align_corners={flag() and mode != 'nearest'}, align_mode={pick([0, 1])}"
            yield f"nn.Upsample({size}, mode={mode!r}, {align}, data_format={layout()})"
        for _ in range(3):
            bounds = [[pick(["", *range(-9, 9)]) for _ in "ab"] for _ in range(2)]
            steps = [f"{start}:{end}:{pick([-3, -2, -1, 1, 2])}" for start, end in bounds]
            yield f"x[:, :, {', '.join(steps)}]"


RANDOM = [(-1, 6, 7, 6)], [(-1, 6, 5, 7, 6)]


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def build(paddle, expressions, **functions):
    """One layer with the outputs of every expression, so that it is saved once."""
    names = {"p": paddle, "nn": paddle.nn, "F": paddle.nn.functional, "np": np}
    names |= {"assigned": assigned, **functions}

    class Each(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.parts = []
            for k, text in enumerate(expressions):
                is_layer = text.startswith("nn.")
                part = eval(text if is_layer else f"lambda x, y=None: {text}", names)
                self.parts.append(self.add_sublayer(str(k), part) if is_layer else part)

        def forward(self, x, y=None):
            results = [part(*([x] if y is None else [x, y])) for part in self.parts]
            # Paddle saves a tensor that is returned twice as one output.
            return [[t.clone() for t in paddle.utils.flatten(each)] for each in results]

    paddle.seed(0)
    layer, rng = Each(), np.random.default_rng(0)
    for parameter in layer.parameters():
        if parameter.ndim == 1:  # these start as zeros and ones, which hide mistakes
            parameter.set_value(rng.uniform(0.5, 1.5, parameter.shape).astype("float32"))
    layer.eval()
    return layer


def vision_model(paddle, name, image, classes=10):
    """With statistics taken from a batch, or activations would vanish or explode with depth."""
    paddle.seed(0)
    model, rng = getattr(paddle.vision.models, name)(num_classes=classes), np.random.default_rng(0)
    model.eval()
    norms = [each for each in model.sublayers() if hasattr(each, "_variance")]

    def calibrate(norm, inputs):
        x = inputs[0].numpy()
        norm._mean.set_value(x.mean((0, 2, 3)))
        norm._variance.set_value(x.var((0, 2, 3)) + x.var())
        norm.weight.set_value(rng.uniform(0.8, 1.6, x.shape[1]).astype("float32"))
        # With a bias near 0, each ReLU layer amplifies rounding errors, in Paddle as here.
        norm.bias.set_value(rng.uniform(0.3, 1.3, x.shape[1]).astype("float32"))

    hooks = [norm.register_forward_pre_hook(calibrate) for norm in norms]
    model(paddle.to_tensor(draw([image], 4)[0]))
    for hook in hooks:
        hook.remove()
    return model


def draw(shapes, size):
    rng = np.random.default_rng(size)
    shapes = [[size + k if n == -1 else n for k, n in enumerate(shape)] for shape in shapes]
    return [np.asarray(2 * rng.standard_normal(shape), "float32") for shape in shapes]


def paddle_inference(paddle, path):
    """A function from a list of inputs to a list of outputs. It runs the file's ops as they are."""
    inference = importlib.import_module("paddle.inference")
    config = inference.Config(str(path), str(path.with_suffix(".pdiparams")))
    config.disable_glog_info()
    config.disable_onednn()
    config.switch_ir_optim(False)
    predictor = inference.create_predictor(config)

    def run(inputs):
        for name, x in zip(predictor.get_input_names(), inputs, strict=True):
            predictor.get_input_handle(name).copy_from_cpu(x)
        predictor.run()
        return [predictor.get_output_handle(x).copy_to_cpu() for x in predictor.get_output_names()]

    return run


def save(paddle, layer, shapes, stem, dtypes=("float32", "float32")):
    pairs = enumerate(zip(shapes, dtypes, strict=False))
    specs = [paddle.static.InputSpec(shape, dtype, f"x{k}") for k, (shape, dtype) in pairs]
    paddle.jit.save(layer, str(stem), specs)
    return stem.with_suffix(".json")
