// The host's side of the Hopper pipeline: which products it takes, their tiles and their maps.
#include <cudaTypedefs.h>

#include "cuda/hopper/kernels.cuh"
#include "cuda/products.cuh"

namespace {
int knob(const char *name, int fallback) {
  const char *v = getenv(name);
  return v ? atoi(v) : fallback;
}

// Both loaders move 16-byte chunks. The gather has no partial chunks, and a 32-bit pitch in bytes.
bool is_loadable(const matrix &x) {
  return x.rows > 0 && x.cols > 0 && is_aligned(x.data, 16) && x.pitch % 8 == 0 &&
         x.pitch <= INT32_MAX && (!x.gather || x.cols % 8 == 0);
}

// Maps a matrix as columns, y and z, where a step of y is one row and a step of z is `z_rows` rows.
// operand_box says what each form uses them for. The origin must be the matrix's own: the copy
// engine touches memory there on behalf of elements that are out of bounds.
gk_status encode_matrix(queue *q, const matrix &x, int y_size, int z_rows, int lines,
                        CUtensorMap *map) {
  if (x.gather) return GK_OK;
  const cuuint64_t pitch = x.pitch * 2;
  const cuuint64_t sizes[] = {cuuint64_t(x.cols), cuuint64_t(y_size), cuuint64_t(x.rows / z_rows)};
  const cuuint64_t strides[] = {pitch, pitch * z_rows};
  const cuuint32_t box[] = {PANEL, cuuint32_t(lines), 1}, steps[] = {1, 1, 1};
  auto encode = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(cuda_of(q)->encode_tensor_map);
  CUresult result =
      encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void *>(x.data), sizes, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return GK_OK;
  return queue_fail(q, GK_ERROR_DEVICE, "the driver refuses to map a %d by %d matrix (error %d)",
                    x.rows, x.cols, int(result));
}

gk_status encode_operands(queue *q, product_kind kind, const product &p, operand_maps *maps) {
  if (kind.form == FORM_TN) {
    TRY(encode_matrix(q, p.a, PANEL, 1, PANEL, &maps->a));
    return encode_matrix(q, p.b, PANEL, 1, PANEL, &maps->b);
  }
  const int b_rows = kind.form == FORM_NN ? p.a.cols : p.b.rows;
  const int b_lines = kind.epilogue == EPILOGUE_SWIGLU ? PAIR_RUN : PANEL;
  TRY(encode_matrix(q, p.a, p.a.rows, p.a.rows, PANEL, &maps->a));
  return encode_matrix(q, p.b, b_rows, b_rows, b_lines, &maps->b);
}

// The rule for tiles. `count(tiling)` estimates how many the launch would have.
//
// Pairs of blocks save a third of the loads, and are used if a is tall enough to be worth sharing
// and few of them would have a block with nothing to do. Tiles are as tall as they can be while
// there is one for at least every second block.
template <typename Count>
tiling choose_tiling(const queue *q, product_form form, bool worth_sharing, Count count) {
  tiling shape = {TILE_HEIGHT, BLOCK_WIDTH, height_unit(form)};
  const tiling pair = {TILE_HEIGHT, 2 * BLOCK_WIDTH, shape.unit};
  const int64_t blocks = count(shape), paired_blocks = 2 * count(pair);
  if (knob("GK_X_PAIR", 1) && worth_sharing && blocks >= q->processors &&
      8 * paired_blocks <= 9 * blocks)
    return pair;
  while (shape.height > PANEL && 100 * count(shape) <= knob("GK_X_FILL", 70) * q->processors)
    shape.height /= 2;
  return shape;
}

gk_status run(queue *q, plan &p) {
  q->path = "hopper";
  p.counter = cuda_of(q)->tile_counter;
  p.experiment = knob("GK_X_FLAGS", 0);
  return p.single.a.gather || p.single.b.gather ? launch_gathering(q, p) : launch_plain(q, p);
}

template <product_form FORM>
int deepest_first(const void *a, const void *b) {
  return product_depth(FORM, static_cast<const product *>(b)) -
         product_depth(FORM, static_cast<const product *>(a));
}

}  // namespace

// All epilogues but EPILOGUE_STORE move whole vectors only.
bool hopper_takes(queue *q, product_kind kind, const product &p) {
  const int vector_cols = kind.epilogue == EPILOGUE_SWIGLU ? 16 : 8;
  const bool whole_vectors = p.out.n % vector_cols == 0 && is_aligned(p.out.data, 16);
  return cuda_of(q)->hopper && kind.dtype != GK_F32 && is_loadable(p.a) && is_loadable(p.b) &&
         (kind.epilogue == EPILOGUE_STORE || whole_vectors);
}

gk_status hopper_grouped(queue *q, const grouped_product_args &args) {
  const product &whole = args.product;
  const product_form form = args.kind.form;
  // Only the device knows the sizes, so the groups are taken to be equal.
  const int32_t height = form == FORM_TN ? whole.a.cols : parts_of(whole.a.rows, args.groups);
  const int64_t groups = form == FORM_TN ? args.groups : min32(args.groups, whole.a.rows);
  tiling shape = choose_tiling(q, form, !whole.a.gather && height > PANEL, [&](tiling t) {
    return groups * tile_count(t, height, whole.out.n);
  });
  plan p = {};
  p.single = whole;
  p.order = grouped_schedule(&args, shape);
  TRY(check_slots(q, &p.order));
  TRY(encode_operands(q, args.kind, whole, &p.maps));
  return run(q, p);
}

gk_status hopper_list(queue *q, const product_list_args &args) {
  const product_form form = args.kind.form;
  qsort(args.products, args.count, sizeof(product),
        form == FORM_TN ? deepest_first<FORM_TN> : deepest_first<FORM_NT>);
  tiling shape = choose_tiling(q, form, true, [&](tiling t) {
    int64_t tiles = 0;
    for (const product *p = args.products; p < args.products + args.count; p++) {
      tiles += tile_count(t, output_rows(form, p), p->out.n);
    }
    return tiles;
  });
  auto encode_all = [&](void *memory) {
    for (int32_t i = 0; i < args.count; i++) {
      TRY(encode_operands(q, args.kind, args.products[i], static_cast<operand_maps *>(memory) + i));
    }
    return GK_OK;
  };
  uploaded_list list;
  TRY(upload_list(q, args, shape, args.count * sizeof(operand_maps), encode_all, &list));
  plan p = {};
  p.listed_maps = static_cast<operand_maps *>(list.extra);
  p.listed = list.products;
  p.order = list.order;
  return run(q, p);
}
