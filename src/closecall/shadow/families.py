"""Built-in ops grouped by how they behave numerically. Keys are `Plan.family` names."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Return memory that nothing has written yet.
ALLOCATES = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")

# Hand the dispatcher a tensor that was filled from a Python list or a NumPy array.
FROM_PYTHON = _names("lift_fresh lift_fresh_copy")

# Take only a shape from their first argument, or overwrite it.
IGNORES_FIRST_OPERAND = _names("""
    new_empty new_empty_strided new_zeros new_ones new_full copy fill zero
    uniform exponential geometric cauchy log_normal random
""")

# Overwrite their first argument when they run in place, and otherwise read it.
REDRAWS = _names("bernoulli normal")

# Change a tensor in place like a view op, but may give it more memory.
RESIZES = _names("resize resize_as")

# Reach past their operand into the rest of its storage.
READS_STORAGE = _names("as_strided_copy as_strided_scatter")

# Batch norm updates its running statistics although its schema does not say so.
UNDECLARED_WRITES = dict.fromkeys(
    _names("native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats"),
    ("running_mean", "running_var"),
)

# Copy values without arithmetic.
MOVES = _names("""
    _to_copy clone copy cat stack index index_select gather embedding flip roll repeat
    constant_pad_nd where masked_fill masked_select tril triu lift_fresh_copy im2col
    select_backward slice_backward select_scatter slice_scatter pixel_shuffle pixel_unshuffle
    channel_shuffle reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d view_copy _to_sparse _to_dense to_padded_tensor
    _nested_tensor_from_mask
""")

# Add up many terms, so their error is set by the terms and not by a result that may cancel.
SUMS = _names("""
    sum nansum mean cumsum dot vdot mv addmv mm addmm bmm baddbmm addbmm convolution
    convolution_backward native_batch_norm_backward native_layer_norm_backward
    native_group_norm_backward _softmax_backward_data _log_softmax_backward_data
    _scaled_dot_product_flash_attention_for_cpu_backward embedding_dense_backward index_add
    scatter_add mkldnn_convolution _grouped_mm cudnn_batch_norm_backward _fused_rms_norm_backward
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention_backward _flash_attention_backward
    _efficient_attention_backward _scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2
""")

# Return counts, and then the edges of the bins.
HISTOGRAMS = _names("histc histogram _histogramdd_from_bin_cts _histogramdd_from_bin_tensors")

COMPARISONS = _names("eq ne lt le gt ge")

# Constant between jumps.
STEPS = (
    HISTOGRAMS
    | COMPARISONS
    | _names("""
    round floor ceil trunc sign sgn heaviside floor_divide
    logical_and logical_or logical_xor logical_not
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine
""")
)

# Wrap around -> the argument that holds the period; None for a period of 1.
SAWTEETH = {"frac": None, "fmod": "other", "remainder": "other"}

# Jump where one operand crosses a limit -> that operand, and the limits: numbers, or the
# names of arguments, with a minus sign for their negatives.
KINKS: dict[str, tuple[str, tuple[float | str, ...]]] = {
    "threshold": ("self", ("threshold",)),
    "threshold_backward": ("self", ("threshold",)),
    "leaky_relu_backward": ("self", (0,)),
    "elu_backward": ("self_or_result", (0,)),
    "_prelu_kernel_backward": ("self", (0,)),
    "rrelu_with_noise_backward": ("self", (0,)),
    "hardtanh_backward": ("self", ("min_val", "max_val")),
    "hardsigmoid_backward": ("self", (-3, 3)),
    "hardswish_backward": ("self", (-3, 3)),
    "hardshrink": ("self", ("lambd", "-lambd")),
    "hardshrink_backward": ("self", ("lambd", "-lambd")),
    "softshrink_backward": ("self", ("lambd", "-lambd")),
}

# Their value is continuous, and only backward reads the positions that they also return.
POOLS = _names("""
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
""")

# Jump at places that only the kernel works out: a branch cut, a margin, the edge of a pixel.
INNER_JUMPS = _names("""
    copysign atan2 angle frexp logit_backward multi_margin_loss_backward
    multilabel_margin_loss_backward _cdist_backward _pdist_backward grid_sampler_2d
    grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward
    cudnn_grid_sampler_backward _segment_reduce_backward
""")

JUMPS = frozenset((*STEPS, *SAWTEETH, *KINKS, *INNER_JUMPS))

# Return vectors of arbitrary sign -> the outputs that hold them as columns, and as rows.
FREE_SIGNS: dict[str, tuple[int, int | None]] = {
    "_linalg_svd": (0, 2),
    "_linalg_eigh": (1, None),
    "linalg_eig": (1, None),
    "linalg_qr": (0, 1),
}

# Their integer outputs are a kernel's working memory, not choices. Each has a rule that says so.
SCRATCH_OUTPUTS = _names("""
    mkldnn_rnn_layer _cudnn_rnn cudnn_batch_norm _batch_norm_with_update _batch_norm_no_update
    _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable
    _flash_attention_forward _efficient_attention_forward miopen_rnn
""")

# Draw whole numbers, against odds that may be computed.
DISCRETE_DRAWS = _names("bernoulli multinomial poisson binomial")

# Say where and how a result is stored, or which gradients are wanted.
HOUSEKEEPING_ARGUMENTS = _names("""
    dtype layout device pin_memory non_blocking memory_format generator output_mask half_to_float
    input_dtype
""")

# May round float32 operands to TF32 on a GPU -> the part of `torch.backends` that allows it.
TF32_SWITCHES = {
    **dict.fromkeys(_names("mm addmm bmm baddbmm addbmm _addmm_activation"), "cuda.matmul"),
    **dict.fromkeys(
        _names("convolution _convolution convolution_backward _cudnn_rnn _cudnn_rnn_backward"),
        "cudnn",
    ),
}
