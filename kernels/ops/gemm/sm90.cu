// The host's side of grouped GEMM on Hopper: which problems the sm90 kernel supports, the choice of
// tile and cluster size, and the TMA tensor maps. sm90_dense.cuh describes the kernel.
#include "ops/gemm/cuda.cuh"
#include "ops/gemm/sm90_params.cuh"

namespace {

// `count` matrices of `rows` rows, that start `rows_apart` rows from each other.
matrix_stack stacked(const matrix &x, int count, int rows, int rows_apart) {
  return {x.data, x.pitch, x.pitch * rows_apart, count, rows, x.cols};
}

// The gather has no partial chunks.
bool is_loadable(const matrix &x) {
  return ::is_loadable(stacked(x, 1, x.rows, 0)) && (!x.gather || x.cols % 8 == 0);
}

// operand_box reads these stacks. In FORM_TN a matrix starts at every row.
matrix_stack stack_for(gemm_form form, const gemm_problem &p, bool is_b) {
  const matrix &x = is_b ? p.b : p.a;
  if (form == FORM_TN) return stacked(x, x.rows, PANEL, 1);
  const int rows = form == FORM_NN && is_b ? p.a.cols : x.rows;
  return stacked(x, x.rows / rows, rows, rows);
}

// `b_length` is that of a line of b's boxes.
gk_status encode_operands(queue *q, gemm_kind kind, const gemm_problem &p, operand_maps *maps,
                          int b_length = PANEL) {
  const int b_lines = kind.epilogue == EPILOGUE_SWIGLU || b_length < PANEL ? PAIR_RUN : PANEL;
  if (!p.a.gather) TRY(encode_stack(q, stack_for(kind.form, p, false), PANEL, PANEL, &maps->a));
  if (p.b.gather) return GK_OK;
  return encode_stack(q, stack_for(kind.form, p, true), b_lines, b_length, &maps->b, true);
}

gk_status encode_sums(queue *q, const grouped_gemm_args &args, dense_params *p) {
  const gemm_output &out = args.problem.out;
  const matrix &a = args.problem.a;
  p->stores_by_tma = cuda_of(q)->stores_by_tma && a.rows / args.groups > SHORT_REDUCTION;
  if (!p->stores_by_tma) return GK_OK;
  return encode_styled_map(q, &p->out_map, out.data, {out.n, a.cols, args.groups},
                           {out.pitch, out.pitch * a.cols}, SUMS_BOX, SUMS_BOX,
                           {CU_TENSOR_MAP_DATA_TYPE_FLOAT32, sizeof(float),
                            CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B});
}

// A matrix starts at every row of the output, so that a box can be cut short; see store_by_tma.
gk_status encode_stores(queue *q, const grouped_gemm_args &args, dense_params *p) {
  const gemm_output &out = args.problem.out;
  const matrix &a = args.problem.a;
  const int32_t rows = args.kind.form == FORM_TN ? args.groups * a.cols : a.rows;
  const matrix_stack stack = stacked({out.data, out.pitch, rows, out.n}, rows, PANEL, 1);
  p->stores_by_tma = args.kind.epilogue == EPILOGUE_STORE && args.kind.act == GK_ACT_NONE &&
                     cuda_of(q)->stores_by_tma && ::is_loadable(stack) && out.n % 8 == 0;
  return p->stores_by_tma ? encode_stack(q, stack, PANEL, PANEL, &p->out_map) : GK_OK;
}

// The rule for tiles. Pairs of blocks save a third of the loads, and are used where they suit, if a
// is tall enough to be worth sharing. Otherwise tiles get shorter while they would leave 30% of the
// card idle.
template <typename Count>
tiling choose_tiling(const queue *q, gemm_form form, int height, bool worth_sharing, Count count) {
  tiling shape = {height, TILE_N, height_unit(form)};
  if (worth_sharing && suits_pairs(q, shape, count)) return paired(shape);
  while (shape.height > PANEL && 10 * count(shape) <= 7 * q->sm_count) shape.height /= 2;
  return shape;
}

gk_status encode_list(queue *q, const gemm_list_args &args, operand_maps *maps) {
  for (int32_t i = 0; i < args.count; i++)
    TRY(encode_operands(q, args.kind, args.problems[i], &maps[i]));
  return GK_OK;
}

template <int CAPACITY = MIN_INLINE_LIST>
gk_status run_inline_list(queue *q, const gemm_list_args &args, tiling shape) {
  if constexpr (CAPACITY < MAX_INLINE_LIST) {
    if (args.count > CAPACITY) return run_inline_list<2 * CAPACITY>(q, args, shape);
  }
  inline_list_params<CAPACITY> p = {};
  set_schedule(q, list_schedule(&args, shape, p.first_slot), shape.width / TILE_N, &p);
  memcpy(p.inline_problems, args.problems, args.count * sizeof(gemm_problem));
  TRY(encode_list(q, args, p.inline_maps));
  return launch_inline_list(q, p);
}

gk_status run_uploaded_list(queue *q, const gemm_list_args &args, tiling shape) {
  auto encode = [&](void *maps) { return encode_list(q, args, static_cast<operand_maps *>(maps)); };
  uploaded_list list;
  TRY(upload_list(q, args, shape, args.count * sizeof(operand_maps), encode, &list));
  dense_params p = {};
  set_schedule(q, list.order, shape.width / TILE_N, &p);
  p.listed = list.problems;
  p.listed_maps = static_cast<operand_maps *>(list.extra);
  return launch_dense(q, p);
}

template <gemm_form FORM>
int longest_k_first(const void *a, const void *b) {
  return gemm_k(FORM, static_cast<const gemm_problem *>(b)) -
         gemm_k(FORM, static_cast<const gemm_problem *>(a));
}

}  // namespace

// All epilogues but EPILOGUE_STORE move whole vectors only.
bool sm90_supports(queue *q, gemm_kind kind, const gemm_problem &p) {
  const int vector_cols = kind.epilogue == EPILOGUE_SWIGLU ? 16 : 8;
  const bool whole_vectors = p.out.n % vector_cols == 0 && is_aligned(p.out.data, 16);
  return cuda_of(q)->hopper && dtype_is_half(kind.dtype) && is_loadable(p.a) && is_loadable(p.b) &&
         (kind.epilogue == EPILOGUE_STORE || whole_vectors);
}

gk_status sm90_grouped_gemm(queue *q, const grouped_gemm_args &args) {
  const gemm_problem &whole = args.problem;
  const quantized &b = args.formats.b;
  const gemm_form form = args.kind.form;
  // Only the device knows the sizes, so the groups are taken to be equal.
  const int32_t height = form == FORM_TN ? whole.a.cols : ceil_div32(whole.a.rows, args.groups);
  const int64_t groups = form == FORM_TN ? args.groups : min32(args.groups, whole.a.rows);
  // Sharing gathered rows gains nothing where they are few or short, or are the reduction, or b is
  // dequantised.
  const int tallest = b.codes ? QUANTIZED_TILE_M : TILE_M;
  const bool worth_sharing = whole.a.gather
                                 ? form != FORM_TN && !b.codes && whole.a.cols > 4 * PANEL &&
                                       4 * int64_t(height) > 3 * tallest
                                 : height > PANEL;
  tiling shape = choose_tiling(q, form, tallest, worth_sharing, [&](tiling t) {
    return groups * tile_count(t, height, whole.out.n);
  });
  dense_params p = {};
  p.single = whole;
  p.has_short_groups =
      whole.a.gather ? 4 * int64_t(height) <= 3 * shape.height : height <= PANEL / 2;
  TRY(args.kind.epilogue == EPILOGUE_ADD ? encode_sums(q, args, &p) : encode_stores(q, args, &p));
  set_schedule(q, grouped_schedule(&args, shape), shape.width / TILE_N, &p);
  p.b_codes = b;
  TRY(encode_operands(q, args.kind, as_loaded(args), &p.maps,
                      b.codes ? code_line_length(b.format) : PANEL));
  if (b.codes) return launch_quantized(q, p);
  return whole.a.gather || whole.b.gather ? launch_moe(q, p) : launch_dense(q, p);
}

gk_status sm90_gemm_list(queue *q, const gemm_list_args &args) {
  const gemm_form form = args.kind.form;
  qsort(args.problems, args.count, sizeof(gemm_problem),
        form == FORM_TN ? longest_k_first<FORM_TN> : longest_k_first<FORM_NT>);
  tiling shape = choose_tiling(q, form, TILE_M, true, [&](tiling t) {
    int64_t tiles = 0;
    for (const gemm_problem *p = args.problems; p < args.problems + args.count; p++) {
      tiles += tile_count(t, output_rows(form, p), p->out.n);
    }
    return tiles;
  });
  const bool is_short = form == FORM_NT && args.count <= MAX_INLINE_LIST;
  return is_short ? run_inline_list(q, args, shape) : run_uploaded_list(q, args, shape);
}
