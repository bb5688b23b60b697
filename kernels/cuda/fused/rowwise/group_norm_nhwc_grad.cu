// group_norm's gradient, channels last. The sums for scale_grad and bias_grad are [2, N, parts, C].
#include "channels_last.cuh"
using Geometry = ChannelsLast;
#include "norm_grad.cuh"

INLINE void apply_with_sums(const NormGrad& args) {
  const ChannelsLast& geometry = args.geometry;
  const ThreadSlice slice = geometry.part_slice(block_from_end());
  const auto row = args.open(slice);
  const auto result = finish_parts(args, row, slice);
  NormGrad::Terms sums = {};
  for_each_tile<SMALL>(row, slice, [&](const auto& tile) {
    tile.for_each([&](const Item<2>& item) { sums = Lanewise<Sum>()(sums, args.apply(result, item, slice)); });
  });
  if (!args.sums) return;
  UNROLL for (int term = 0; term < 2; ++term) {
    const Vector total = geometry.group().reduce(sums[term], Lanewise<Sum>());
    const i64 partial_row = (term * geometry.outer + slice.line) * geometry.parts.value + slice.part;
    if (geometry.group().rank() == 0 && slice.first < slice.stop) {
      store(args.sums + partial_row * geometry.inner + slice.column, total);
    }
  }
}

KERNEL(group_norm_nhwc_grad_reduce, NormGrad, STRIP_THREADS, 2) { reduce_pass<SMALL>(args); }
KERNEL(group_norm_nhwc_grad_apply, NormGrad, STRIP_THREADS, 2) { apply_with_sums(args); }

KERNEL(group_norm_nhwc_grad_both, NormGrad, STRIP_THREADS, 2) {
  reduce_pass<SMALL>(args, block_from_end());
  __syncthreads();
  apply_with_sums(args);
}
