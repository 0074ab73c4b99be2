"""Statements to draw from. A line gives names, then an f-string over `operands.Operands`.

`OP` is spelled in any way that `mlower ops` lists for the name: function, method, in place, or as
a layer. `#` in a line stands for each of 1, 2 and 3. A subject must come before what depends on it.
A draw that PyTorch refuses is dropped, so a template need only be valid often.
"""

TEXT = r"""
sin cos tanh sigmoid expit erf erfc exp exp2 expm1 atan arctan sinh cosh asinh arcsinh sinc ndtr deg2rad rad2deg: OP({one(x, x, t)})
neg negative abs absolute square positive sign sgn signbit floor ceil trunc fix round frac relu angle isreal: OP({t})
isnan isinf isfinite isposinf isneginf: OP({one(f'{x}.detach().log()', f'1 / {x}.detach().floor()')})
sqrt rsqrt reciprocal log log2 log10 log1p entr lgamma gammaln digamma: OP({positive})
tan asin arcsin acos arccos atanh arctanh erfinv ndtri logit: OP({unit})
acosh arccosh: OP({positive} + 1)
round: OP({x}, decimals={upto(2)})
logit: OP({unit}, eps=0.2)
nan_to_num: OP(torch.where({x} > 0, {x}, {x}.detach().log() / 0), {number})
relu6 hardtanh leaky_relu elu celu selu gelu silu softplus mish logsigmoid hardsigmoid hardswish softsign tanhshrink hardshrink softshrink rrelu: OP({x} * {number})
leaky_relu elu celu softplus hardshrink softshrink: OP({x}, {one(0.2, 1.5)})
hardtanh threshold: OP({x}, {one(-0.3, 0.1)}, 0.6)
gelu: OP({x}, approximate='tanh')
prelu: OP({x3}, {f(one(1, b))})
glu: OP(torch.cat([{x}, {like}], {dim}), {dim})
add sub subtract mul multiply maximum minimum max min fmax fmin rsub eq ne not_equal lt less le less_equal gt greater ge greater_equal: OP({t}, {other})
logical_and logical_or logical_xor: OP({t}.detach(), {other})
add sub mul eq lt ge rsub: OP({t}, {number})
add sub: OP({x}, {y}, alpha={number})
atan2 arctan2 hypot logaddexp logaddexp2 copysign isclose: OP({x}, {y})
heaviside: OP({x}.detach().round(), {y}.detach())
div divide true_divide floor_divide remainder fmod: OP({t}, {one(number, f'{other} * 1 + 12')})
div: OP({t}, {one(number, f'{ints} + 12')}, rounding_mode='{one('floor', 'trunc')}')
pow float_power: OP({positive}, {one(y, number)})
pow: OP({t}, {upto(3, 0)})
xlogy xlog1py: OP({x}, {y}.abs() + 0.3)
ldexp: OP({x}, {index(4, *s)})
addcmul addcdiv: OP({x}, {y}, {y}.abs() + 1, value={number})
lerp: OP({x}, {y}, {one(y, 0.3, 0.8)})
clamp clip: OP({t}, {one(-1, -0.5, None)}, {one(0.5, 2)})
clamp: OP({x}, {one(y, None)}, {y})
clamp_min clamp_max: OP({x}, {one(y, number)})
where: torch.where({x} > {y}, {one(x, number)}, {other})
where: {x}.where({mask}, {y})
masked_fill: OP({t}, {mask}, {upto(3, 0)})
logical_not bitwise_not: OP({one(n, m)})
bitwise_and bitwise_or bitwise_xor: OP({n}, {one(ints, mask, 5)})
bitwise_left_shift bitwise_right_shift: OP({n}, {one(2, index(4, *s))})
arithmetic: {t} {one('+', '-', '*')} {one(other, y, number)}
arithmetic: {x} * {y} + {y} / ({y}.square() + 1)
arithmetic: {x} - {x}.{one('mean', 'sum', 'amax')}({dims}, keepdim=True)
arithmetic: {one(number, 2)} {one('/', '**', '-', '%', '//')} {positive}
arithmetic: -{x} * ({x} {one('<', '>=', '!=')} {y})
arithmetic: ({m} {one('&', '|', '^')} ~{mask}) * {y}
subnormal: ({x} * 2.0**-128 {one('+', '-')} {y} * 2.0**-127) * 2.0**64 * 2.0**64
subnormal: ({x}.relu().detach() + 2.0**-149).log() + ({x}.detach().tanh() - 90).exp().log()
infinity: {x}.masked_fill({mask}, {one('-math.inf', '-math.inf', 'math.inf')})
ties: {one(f'({x} * 2).round() + {x} - {x}.detach()', f'{x}.clamp(-0.5, 0.75)', f'{x}.amax({dim}, True).expand({s})')}

to type: OP({t}, {dtype})
float double long int bool: OP({t})
byte: OP({t}.abs())
cfloat: OP({x})
type_as to: OP({t}, {other})
FloatTensor LongTensor IntTensor DoubleTensor BoolTensor ByteTensor: {x}[..., None] * OP([1, 0, 1]).to(device)
clone contiguous detach resolve_conj resolve_neg: OP({t})
data: {x}.data * {x}
no_grad: with torch.no_grad():\n    kept = {x} * {y}\nkept * {x}
size shape ndim: {x} * {x}.size({dim}) + {x}.shape[{dim}] - {x}.ndim
numel nelement dim ndimension is_floating_point is_complex is_contiguous: {x} * OP({x})

sum mean prod nansum nanmean: OP({x})
sum amax amin any all: OP({t}, {dims}, keepdim={flag})
mean logsumexp nansum nanmean var std var_mean std_mean: OP({x}, {dims}, keepdim={flag})
var std var_mean std_mean: OP({x}, {dim}, correction={upto(2, 0)})
sum cumsum: OP({t}, {dim}, dtype=torch.float64)
prod cumprod: OP({x}{one('', '.relu()', '.tanh()')}, {dim})
max min argmax argmin: OP({t}{one('', f', {dim}', f', {dim}, True')})
aminmax: OP({x}.detach(), dim={dim})
count_nonzero: OP({t}, {one(None, dim)})
sum_to_size: OP({x}, {broadcastable()})
cumsum cummax cummin: OP({t} * 1, {dim})
softmax log_softmax softmin logcumsumexp: OP({x} * {number}, {dim})
norm vector_norm: OP({x}, {one(1, 2, 3, 'math.inf')}, {dim}, {flag})
matrix_norm: OP({x3}, {one(1, -1, 'math.inf', repr('fro'))})
dist: OP({x}, {y}, {upto(3)})
renorm: OP({x}, {upto(2)}, {dim}, 1.5)
normalize: OP({x}, {upto(2)}, {dim})
cosine_similarity: OP({x}, {like}, {dim})
pairwise_distance: OP({x2}, {like}, {upto(3)})
cdist: OP({x2}, {f(c, b)}, {upto(3)})
pdist: OP({x2}, {upto(3)})
diff: OP({t}, {upto(2)}, {dim})
trace: OP({x2})
sort argsort: OP({t}, dim={dim}, descending={flag}, stable=True)
msort median: OP({untied})
median: OP({untied}, {dim}, {flag})
topk: OP({untied}, {upto(size)}, {dim}, {flag})
kthvalue: OP({untied}, {upto(size)}, {dim}, {flag})
quantile: OP({untied}, {one(0.3, 0.5, 0.9)}, {dim})
searchsorted: OP({x1}.sort().values, {f(b, c)}, right={flag})
bucketize: OP({x}, {f(e)}.sort().values, right={flag})
histc: OP({f(e)}.round(), bins=4, min=-2, max=2)
isin: OP({n}, {index(9, 4)}, invert={flag})

matmul mm: OP({x2}, {f(b, c)})
matmul: {x3} @ {f(*one([c], [c, d], [a, c, d], [1, c, d], [e, 1, c, d]))}
matmul: {x2}.T @ {f(a, c)}
matmul: {x2}.double() @ {f(c, b)}.double().T
matmul: OP({x1}, {f(*one([a], [a, b], [c, a, b]))})
linear: OP({x}, {f(e, s[-1])}, {maybe(e)})
linear: OP({x2}, {f(c, b)}, {f(c)}).{one('relu', 'tanh', 'exp')}() * {f(a, c)}
grouped_mm: OP({f(5, 4)}, {f(2, 4, 8)}, offs=torch.tensor([{upto(5)}, 5]).int())
bilinear: OP({x2}, {f(a, c)}, {f(k, b, c)}, {maybe(k)})
bmm: OP({x3}, {f(a, c, d)})
mv: OP({x2}, {f(b)})
dot vdot: OP({x1}, {like})
vecdot: OP({x}, {like}, dim={dim})
inner: OP({x}, {f(e, s[-1])})
outer ger: OP({x1}, {f(b)})
addmm: {x2}.sum() + OP({f(a, c)}, {f(a, b)}, {f(b, c)}, beta={number}, alpha={number})
addmv: OP({x1}, {f(a, b)}, {f(b)}, beta={number})
addr: OP({x2}, {f(a)}, {f(b)}, alpha={number})
baddbmm: OP({x3}, {f(a, b, d)}, {f(a, d, c)}, beta={number})
addbmm: OP({x2}, {f(c, a, d)}, {f(c, d, b)}, alpha={number})
multi_dot: OP([{x2}, {f(b, c)}, {f(c, d)}])
matrix_power: OP({f(k + 1, k + 1)}, {upto(4, 0)})
kron: OP({x}, {f(k, g)})
cross: OP({f(a, 3)}, {f(a, 3)}, dim=-1)
tensordot: OP({x3}, {f(c, d, a)}, ([0, 2], [2, 0]))
einsum: OP('abc,{one('cd->dba', 'cd->a', 'cd')}', {x3}, {f(c, d)})
einsum: OP('abc,adc,b->adb', {x3}, {f(a, d, c)}, {f(b)})
einsum: OP('aab->{one('a', 'ba', '')}', {f(k, k, b)})
scaled_dot_product_attention: OP({x4}, {f(a, b, e, d)}, {f(a, b, e, k)}, {one('', 'is_causal=True', 'scale=0.3', f'attn_mask={f(c, e)}', f'attn_mask={bools(c, e)}')})
recurrence: h = {x2}\nstep = {f(b, b)} / {b}\nfor t in range({upto(5, 2)}):\n    h = (F.linear(h, step) + t).tanh()\nh
recurrence: steps = {x3}\nfilled = torch.zeros({s})\nfor t in range(min({b}, 6)):\n    filled[:, t] = steps[:, t] + filled[:, t - 1].sin()\nfilled
recurrence: torch.stack([part.cos() * i for i, part in enumerate({x}.unbind({dim})[:9])], {dim})

view reshape: OP({t}, {one([-1], s[::-1], [1, -1, s[-1]], [s[0], -1])})
view_as reshape_as: OP({t}, {f(*s[::-1])})
flatten: OP({t}, {dim})
adjoint: OP({x3})
ravel t fliplr flipud atleast_1d atleast_2d atleast_3d squeeze: OP({t})
T: {x2}.T
H: {x2}.H
mT: {x3}.mT
mH: {x3}.mH
unflatten: OP({t}, {dim}, ({upto(3)}, -1))
permute: OP({t}, {order})
transpose swapdims swapaxes movedim moveaxis: OP({t}, {dim}, {order[0]})
squeeze unsqueeze unbind: OP({t}, {dim})
expand broadcast_to: OP({t}, {[k] + [one(n, 3) if n == 1 else n for n in s]})
expand_as: OP({t}, {f(k, *s)})
broadcast_tensors: OP({t}, {other})
broadcast_shapes: {x}.expand(OP({s}, {[k] + [1] * len(s)}))
narrow: OP({t}, {dim}, {upto(size, 0) // 2}, {upto(size)})
select: OP({t}, {dim}, {upto(size - 1, -size)})
unfold: {t}.unfold({dim}, {upto(size)}, {upto(3)})
diagonal: OP({x3}, offset={upto(1, -1)}, dim1={dim}, dim2={order[0]})
split chunk tensor_split: OP({t}, {upto(size)}, {dim})
split split_with_sizes: OP({t}, {[1, size - 1]}, {dim})
hsplit vsplit dsplit: OP({x3}, [1])
cat concat concatenate: OP([{t}, {f(*along(k))}, {t}], {dim})
stack: OP([{t}, {like}], {dim})
hstack vstack row_stack dstack column_stack: OP([{x}, {like}])
meshgrid: OP({x1}, {f(b)}, indexing='{one('ij', 'xy')}')
cartesian_prod: OP({x1}, {f(k)})
block_diag: OP({x2}, {f(k, g)})
repeat tile: OP({t}, {[upto(2) for _ in range(len(s) + upto(1, 0))]})
repeat_interleave: OP({t}, {k}, {one(dim, None)})
flip: OP({t}, {dims})
roll: OP({t}, {upto(5, -5)}, {dim})
rot90: OP({t}, {upto(3, -1)})
tril triu diag diag_embed diagflat: OP({t}, {upto(1, -1)})
fill_diagonal: OP({x2}, {number})
pad constant_pad_nd: OP({t}, {[upto(2, -1) for _ in range(2 * upto(2))]}, value={upto(1, 0)})
pad: OP({x4}, {[upto(2, 0) for _ in range(4)]}, '{one('reflect', 'replicate', 'circular')}')
pixel_shuffle channel_shuffle: OP({image(2, g * k * k)}, {k})
pixel_unshuffle: OP({f(g, 2, 2 * k, 3 * k)}, {k})

index: {t}[{slices}]
index: {t}[{index(s[0], *shape(upto(2)))}]
index: {t}[..., {index(s[-1], k)} - {one(0, s[-1])}]
index: {x3}[{index(a, k, 1)}, :, {index(c, g)}]
write: {t}[{slices}] {one('=', '+=', '*=')} {one(number, 2, f'{like}[{slices}].cos()', f'{t}[{slices}] * 2')}
write: {t}[{bools(*s)}] = {upto(3, 0)}
write: {x}.transpose(0, {dim})[{distinct(upto(size))}] {one('=', '+=')} {f()}
write: target = {x}\ntarget {one('+=', '-=', '*=')} {y}.sin()
write: copied = {x} * 1\npart = copied[{slices}]\npart.mul_({number}).add_({f()})\ncopied + part.mean()
copy: OP({t}, {other} * 1)
fill: OP({t}, {upto(3, 0)})
zero: OP({t})
index_put: OP({x2}, ({index(a, k)}, {index(b, k)}), {f(k)}, accumulate=True)
gather take_along_dim: OP({t}, {one(f'{dim}, {index(size, *along(k))}', f'{index(size, *along(k))}, {dim}')})
index_select: OP({t}, {dim}, {index(size, e)})
take: OP({t}, {index(size, k, g)})
scatter: OP({x}, {dim}, {distinct(*along(k))}, {one(number, f(*along(k)))})
scatter_add: OP({x}, {dim}, {index(size, *along(k))}, {f(*along(k))})
scatter_reduce: OP({x}, {dim}, {index(size, *along(k))}, {f(*along(k))}{one('', '.relu()')}, '{one('sum', 'prod', 'mean', 'amax', 'amin')}', include_self={flag})
index_add: OP({x}, {dim}, {index(size, k)}, {f(*along(k))}, alpha={number})
index_copy: OP({x}, {dim}, {distinct(k)}, {f(*along(k))})
index_reduce: OP({x}, {dim}, {index(size, k)}, {f(*along(k))}, '{one('prod', 'mean', 'amax', 'amin')}', include_self={flag})
index_fill: OP({x}, {dim}, {index(size, k)}, {number})
masked_scatter: OP({x}, {mask}, {like}.cos())
select_scatter: OP({x2}, {f(a)}, 1, {upto(b) - 1})
slice_scatter: OP({x}, {f(*along(size // 2))}, {dim}, 1, None, 2)
diagonal_scatter: OP({x2}, {f(min(a, b))})
one_hot: OP({index(5, *shape(upto(2)))}, {upto(7, 5)})
embedding: OP({index(a, k, g)}, {f(a, b)}, {one(None, 0)})
embedding_bag: OP({index(a, k, g)}, {f(a, b)}, mode='{one('sum', 'mean', 'max')}')

zeros ones empty: {x} + OP({s}, dtype={dtype})
full: {x} * OP({s}, {number})
zeros_like ones_like empty_like: OP({t}) + {t}
full_like: OP({t}, 3) * {t}
new_zeros new_ones new_empty: OP({t}, {broadcastable()}) + {t}
new_full: OP({t}, {broadcastable()}, 2) * {t}
new_tensor: OP({x}, [{number}]) * {x}
tensor as_tensor: {x}[..., None] * OP([{number}, 2, {number}])
scalar_tensor: {x} * OP({number})
arange: {x}[..., None] * OP({number}, {upto(7, 4)}, {one(1, 2, 0.75)})
linspace logspace: {x}[..., None] * OP({number}, 1, {k})
eye: {x2} * OP({a}, {b})
tril_indices triu_indices: OP({k + 1}, {g}, {upto(1, -1)})
hamming_window hann_window: {x1} * OP({a}, {flag})

complex: OP({x}, {like})
polar: OP({positive}, {like})
view_as_complex: OP(torch.stack([{x}, {like}], -1))
view_as_real abs angle conj conj_physical exp sum mean sqrt log square reciprocal neg: OP({z})
real: {z}.real
imag: {z}.imag
complex: {z} {one('+', '-', '*', '/')} {one(y, '(1 + 2j)', shaped('complex', broadcastable()))}
complex: {z} @ {shaped('complex', [s[-1], k])}

conv#d: OP({image(#, g * k)}, {f(g * upto(6), k, *[upto(3) for _ in range(#)])}, None, {window(#)}, {window(#, 2, 0)}, {window(#, 2)}, {g})
conv#d: OP({image(#)}, {f(e, b, *[k] * #)}, {maybe(e)}, padding='{one('same', 'valid')}')
conv_transpose#d: OP({image(#, g * k)}, {f(g * k, 2, *[upto(3) for _ in range(#)])}, {maybe(2 * g)}, {window(#)}, {window(#, 1, 0)}, {upto(1, 0)}, {g}, {window(#, 2)})
unfold: F.unfold({x4}, {window(2)}, {window(2, 2)}, {window(2, 1, 0)}, {window(2, 2)})
fold: OP({f(k, g * 4, 12)}, (4, 5), 2)
max_pool#d: OP({image(#)}, {window(#)}, {window(#)}, {upto(1, 0)}, {window(#, 2)}, {flag}, return_indices={flag})
avg_pool#d: OP({image(#)}, {window(#)}, {window(#)}, {upto(1, 0)}, {flag}, {flag})
adaptive_avg_pool#d adaptive_max_pool#d: OP({image(#)}, {window(#, 5)})
max_unpool1d: OP(*F.max_pool1d({image(1, k)}, 2, return_indices=True), 2)
max_unpool2d: OP(*F.max_pool2d({image(2, k)}, 2, return_indices=True), 2)
interpolate upsample: OP({x4}, {one(f'size={window(2, 11)}', f'scale_factor={one(2, 0.5, 1.5)}')}, mode='{one('nearest', 'nearest-exact', 'area', 'bilinear', 'bicubic')}')
interpolate: OP({x3}, size={upto(9)}, mode='linear', align_corners={flag})
affine_grid: OP({f(k, 2, 3)}, [{k}, 1, {g + 1}, 4], {flag})
grid_sample: OP({x4}, {f(a, k, g, 2)}, '{one('bilinear', 'nearest')}', '{one('zeros', 'border', 'reflection')}', {flag})
layer_norm: OP({x}, {s[dim:]}, {maybe(*s[dim:])}, {maybe(*s[dim:])}, 1e-2)
rms_norm: OP({x}, {s[dim:]}, {maybe(*s[dim:])}, 1e-2)
group_norm: OP({image(upto(2), g * k)}, {g}, {f(g * k)}, {f(g * k)})
batch_norm: OP({image(upto(2, 0))}, None, None, {maybe(b)}, {maybe(b)}, True)
batch_norm: OP({image(upto(2, 0))}, {fixed(b)}, {fixed(b)}, {maybe(b)}, {maybe(b)})
instance_norm: OP({image(upto(2))}, weight={maybe(b)}, eps=1e-2)
local_response_norm: OP({x4}, {k}, 0.1)

mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss: OP({x}, {like}, reduction={reduction})
binary_cross_entropy: OP({unit}, {like}.sigmoid(), reduction={reduction})
binary_cross_entropy_with_logits: OP({x} + 1, {like}.sigmoid(), pos_weight={fixed(s[-1])}, reduction={reduction})
cross_entropy nll_loss: OP({image(upto(2, 0))} + 1, {index(b, a, *s[2:])}, {one(None, fixed(b))}, ignore_index={one(-100, 0)}, reduction={reduction})
cross_entropy: OP({x2} + 1, {one(index(b, a), f'{like}.softmax(1)')}, label_smoothing=0.1, reduction={reduction})
kl_div: OP({x2}.log_softmax(1), {like}.softmax(1), reduction={one(reduction, repr('batchmean'))})
multilabel_soft_margin_loss: OP({x2}, {bools(a, b)}.float(), reduction={reduction})
soft_margin_loss hinge_embedding_loss: OP({x2}, {signs(a, b)}.float(), reduction={reduction})
gaussian_nll_loss: OP({x}, {like}, {like}.exp(), {flag}, reduction={reduction})
margin_ranking_loss: OP({x1}, {like}, {signs(a)}, 0.2, reduction={reduction})
cosine_embedding_loss: OP({x2}, {like}, {signs(a)}, 0.2, reduction={reduction})
triplet_margin_loss: OP({x2}, {like}, {like}, swap={flag}, reduction={reduction})
multi_margin_loss: OP({x2}, {index(b, a)}, {upto(2)}, reduction={reduction})

ReLU ReLU6 LeakyReLU ELU CELU SELU GELU SiLU Mish Sigmoid LogSigmoid Tanh Softplus Softsign Hardtanh Hardsigmoid Hardswish Hardshrink Softshrink Tanhshrink PReLU Identity Flatten: OP()({x})
Softmax2d: OP()({x4})
Threshold: OP(threshold=0.1, value={number})({x})
Softmax Softmin LogSoftmax GLU: OP(dim={x and dim})({x})
Linear: OP(in_features={x and s[-1]}, out_features={e}, bias={flag})({x})
Bilinear: OP(in1_features={b}, in2_features={k}, out_features={g})({f(a, b)}, {f(a, k)})
Embedding EmbeddingBag: OP(num_embeddings={a}, embedding_dim={b}, padding_idx={one(None, 0)})({index(a, k, g)})
Conv#d ConvTranspose#d: OP(in_channels={g * k}, out_channels={g * upto(6)}, kernel_size={window(#)}, stride={window(#, 2)}, padding={window(#, 1, 0)}, groups={g}, bias={flag})({image(#, g * k)})
Conv#d: OP(in_channels={k}, out_channels={g}, kernel_size=3, padding=1, padding_mode='{one('reflect', 'replicate', 'circular')}')({image(#, k)})
MaxPool#d AvgPool#d: OP(kernel_size={window(#)}, stride={window(#)}, ceil_mode={flag})({image(#)})
AdaptiveAvgPool#d AdaptiveMaxPool#d: OP(output_size={upto(4)})({image(#)})
BatchNorm#d InstanceNorm#d: OP(num_features={k}, affine={flag}, track_running_stats={flag}, momentum=0.3)({image(#, k)})
ZeroPad1d ReflectionPad1d ReplicationPad1d: OP(padding={upto(2)})({x3})
ZeroPad2d ReflectionPad2d ReplicationPad2d: OP(padding={upto(2)})({x4})
ConstantPad1d ConstantPad2d: OP(padding={upto(2)}, value={number})({x3})
LayerNorm RMSNorm: OP(normalized_shape={x and s[dim:]}, eps=1e-2)({x})
GroupNorm: OP(num_groups={g}, num_channels={g * k})({image(2, g * k)})
LocalResponseNorm: OP(size={k})({x4})
Upsample: OP(scale_factor={k}, mode='{one('nearest', 'bilinear')}')({x4})
Unflatten: OP(dim=-1, unflattened_size=(1, -1))({x})
PixelShuffle: OP(upscale_factor={k})({image(2, k * k)})
PixelUnshuffle: OP(downscale_factor={k})({f(g, 2, 2 * k, k)})
ChannelShuffle: OP(groups={g})({image(2, g * k)})
Unfold: OP(kernel_size={window(2)}, padding=1)({x4})
Fold: OP(output_size=(4, 5), kernel_size=2)({f(k, 4, 12)})
rnn_tanh_cell rnn_relu_cell: OP({f(a, b)}, {f(a, c)}, {f(c, b)}, {f(c, c)}, {f(c)}, {f(c)})
gru_cell: OP({f(a, b)}, {f(a, k)}, {f(3 * k, b)}, {f(3 * k, k)})
lstm_cell: OP({f(a, b)}, [{f(a, k)}, {f(a, k)}], {f(4 * k, b)}, {f(4 * k, k)})[1]
rnn_tanh rnn_relu: OP({f(g, a, b)}, {f(1, a, k)}, [{f(k, b)}, {f(k, k)}], False, 1, 0.0, False, False, False)[0]
gru: OP({f(a, g, b)}, {f(1, a, k)}, [{f(3 * k, b)}, {f(3 * k, k)}], False, 1, 0.0, False, False, True)[0]
lstm: OP({f(g, a, b)}, [{f(1, a, k)}, {f(1, a, k)}], [{f(4 * k, b)}, {f(4 * k, k)}], False, 1, 0.0, True, False, False)[0]
RNNCell GRUCell LSTMCell: OP(input_size={b}, hidden_size={c}, bias={flag})({f(a, b)})
RNN GRU LSTM: OP(input_size={b}, hidden_size={upto(9)}, num_layers={upto(2)}, bidirectional={flag}, batch_first={flag})({f(k, g, b)})[0]
MultiheadAttention: OP(embed_dim={g * 4}, num_heads={g})({f(a, k, g * 4)}, {f(b, k, g * 4)}, {f(b, k, g * 4)})
TransformerEncoderLayer: OP(d_model={g * 4}, nhead={g}, dim_feedforward={upto(9)}, dropout=0.0, norm_first={flag})({f(a, k, g * 4)})
TransformerDecoderLayer: OP(d_model={g * 4}, nhead={g}, dim_feedforward={upto(9)}, dropout=0.0, norm_first={flag})({f(a, k, g * 4)}, {f(b, k, g * 4)})
MSELoss L1Loss SmoothL1Loss HuberLoss: OP(reduction={reduction})({x}, {like})
BCELoss: OP(reduction={reduction})({unit}, {like}.sigmoid())
BCEWithLogitsLoss: OP(reduction={reduction})({x} + 1, {like}.sigmoid())
CrossEntropyLoss NLLLoss: OP(reduction={reduction})({x2} + 1, {index(b, a)})
KLDivLoss: OP(reduction='sum')({x2}.log_softmax(1), {like}.softmax(1))
CosineSimilarity PairwiseDistance: OP()({x2}, {like})

fft ifft rfft irfft: OP({x}, {one(None, upto(12, 2))}, {dim}, {one(None, "'ortho'", "'forward'")})
fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn fftshift ifftshift: OP({one(x2, x3)})
fftfreq rfftfreq: {x1} * OP({one(a, 2 * a - 1)}, 0.5)
stft: OP({f(k, upto(40, 20))}, 8, {upto(4)}, window=torch.hann_window(8), return_complex=True)
istft: OP(torch.view_as_complex({f(5, upto(6, 2), 2)}.contiguous()), 8, {upto(4)}, window=torch.hamming_window(8))
inv inverse det slogdet logdet: OP({f(k, g, g)}.tanh() + 4 * torch.eye({g}))
solve: OP({f(g, g)}.tanh() + 4 * torch.eye({g}), {f(g, a)})
solve_triangular: OP({f(g, g)}.tanh() + 4 * torch.eye({g}), {f(g, a)}, upper={flag})
cholesky: OP(({f(g, a)}.tanh() + torch.eye({g}, {a})).cov(correction=0).view({g}, {g}) + torch.eye({g}))
cholesky_solve: OP({f(g, a)}, {f(g, g)}.tanh().tril() + 4 * torch.eye({g}))
qr: OP({f(g, a)}.tanh() + 4 * torch.eye({g}, {a}))
matrix_exp: OP({f(k, g, g)}.tanh())
cov corrcoef: OP({f(k, upto(9, 5))})
trapezoid trapz: OP({x}, dim={dim})
log_ndtr: OP({x})
as_strided: OP({f(6, 5)}.flatten().clone(), ({k}, {g}), ({upto(7)}, {upto(7)}), {upto(2, 0)})
put: OP({x1}, {index(a, k)}, {f(k)}, True)
unravel_index: OP({index(12, a)}, (3, 4))
upsample_nearest upsample_bilinear: OP({x4}, scale_factor=2)
ctc_loss: OP({f(7, k, 4)}.log_softmax(2), {index(3, k, g)} + 1, [7] * {k}, [{g}] * {k})
Normal: OP({x}, {y}.abs() + 0.3).log_prob({like})
Categorical: OP(logits={x2}).log_prob({index(b, a)})
Bernoulli: OP(logits={x}).entropy()
kl_divergence: OP(torch.distributions.Normal({x}, 2.0), torch.distributions.Normal({y}, 0.5))
"""

# What every program is padded with, so that each operation meets views, writes and reductions.
COMMON = """
arithmetic arithmetic arithmetic index index write write recurrence matmul matmul linear
view reshape permute transpose expand flip unfold narrow split cat stack pad gather scatter_add
sum sum mean amax max cumsum softmax log_softmax layer_norm relu tanh where to conv2d
subnormal infinity ties ties
"""


def read_templates(text):
    templates = {}
    for line in filter(None, text.splitlines()):
        for rank in "123" if "#" in line else "-":
            names, template = line.replace("#", rank).split(": ", 1)
            for name in names.split():
                templates.setdefault(name, []).append(template)
    return templates


TEMPLATES = read_templates(TEXT)
