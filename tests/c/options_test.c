// Options structs of other versions' sizes, and the layouts that compiled programs rely on. Each
// struct is placed just before a page that cannot be read, so reading past its end is a crash.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gk_lua.h"
#include "support.h"

#define LATER_VERSION "does not have it: the program needs a later version"

// Where each struct's last field ended in its first release.
#define OPTIONS(X)                                 \
  X(gk_adamw_options, clip, 32)                    \
  X(gk_allocator_options, min_temporary_bytes, 32) \
  X(gk_attention_options, per, 28)                 \
  X(gk_cross_entropy_options, ignore_index, 16)    \
  X(gk_decode_options, skip_special, 8)            \
  X(gk_encode_options, added, 8)                   \
  X(gk_experts_options, swiglu_shift, 40)          \
  X(gk_fused_linear_options, residual_scale, 48)   \
  X(gk_gather_lse_options, label_sets, 8)          \
  X(gk_gmm_options, act, 20)                       \
  X(gk_group_gemm_options, concat, 5)              \
  X(gk_group_norm_options, algo, 12)               \
  X(gk_interpreter_options, print_data, 32)        \
  X(gk_matmul_options, bias, 16)                   \
  X(gk_moe_options, parallel, 20)                  \
  X(gk_npz_options, compress, 8)                   \
  X(gk_read_options, float_dtype, 8)               \
  X(gk_reduce_options, keepdim, 9)                 \
  X(gk_paged_attention_options, block, 168)        \
  X(gk_rotary_options, positions, 40)              \
  X(gk_route_options, scale, 40)                   \
  X(gk_sample_options, positions, 32)              \
  X(gk_save_options, shard_bytes, 24)              \
  X(gk_selected_attention_options, scale, 32)      \
  X(gk_sgd_options, clip, 24)                      \
  X(gk_sparse_matmul_options, trans_b, 10)         \
  X(gk_swiglu_options, shift, 24)

#define FIRST_SIZE(type, last, size) type##_first_size = size,
enum { OPTIONS(FIRST_SIZE) };

// Each function with options, and arguments that it refuses whatever the options are.
#define CALLS(X)                                                                                  \
  X(gk_adamw_step, gk_adamw_options, cx, NULL, 0, NULL, options)                                  \
  X(gk_attention, gk_attention_options, cx, NULL, NULL, NULL, NULL, options, NULL, NULL)          \
  X(gk_cross_entropy, gk_cross_entropy_options, cx, NULL, NULL, options, NULL, NULL)              \
  X(gk_gmm, gk_gmm_options, cx, NULL, NULL, (gk_sizes){0}, options, NULL, NULL)                   \
  X(gk_group_gemm, gk_group_gemm_options, cx, NULL, 0, options, NULL, NULL)                       \
  X(gk_group_norm, gk_group_norm_options, cx, NULL, 1, NULL, NULL, 0, options, NULL, NULL)        \
  X(gk_matmul, gk_matmul_options, cx, NULL, NULL, options, NULL, NULL)                            \
  X(gk_moe, gk_moe_options, cx, NULL, NULL, NULL, NULL, 1, options, NULL, NULL)                   \
  X(gk_reader_read, gk_read_options, cx, reader, NULL, CPU, options, NULL)                        \
  X(gk_reader_read_sparse, gk_read_options, cx, reader, NULL, CPU, options, NULL)                 \
  X(gk_reduce, gk_reduce_options, cx, GK_SUM, NULL, options, NULL, NULL)                          \
  X(gk_rotary, gk_rotary_options, cx, NULL, 0, options, NULL, NULL)                               \
  X(gk_save_safetensors, gk_save_options, cx, NULL, NULL, 0, options)                             \
  X(gk_sgd_step, gk_sgd_options, cx, NULL, 0, NULL, options)                                      \
  X(gk_sparse_matmul, gk_sparse_matmul_options, cx, (gk_sparse_factor){0}, (gk_sparse_factor){0}, \
    options, NULL, NULL, NULL)

// The same for functions that came after 0.1, and so have no plain name that takes options.
#define LATER_CALLS(X)                                                                             \
  X(gk_experts, gk_experts_options, cx, NULL, NULL, NULL, NULL, NULL, options, NULL, NULL)         \
  X(gk_fused_linear, gk_fused_linear_options, cx, NULL, NULL, options, NULL)                       \
  X(gk_gather_lse_with, gk_gather_lse_options, cx, NULL, NULL, NULL, NULL, 1, true, options, NULL, \
    NULL)                                                                                          \
  X(gk_norm, gk_reduce_options, cx, NULL, 2, options, NULL, NULL)                                  \
  X(gk_paged_attention, gk_paged_attention_options, cx, NULL, NULL, NULL, NULL, NULL, options,     \
    NULL)                                                                                          \
  X(gk_route_with, gk_route_options, cx, NULL, 1, options, NULL, NULL, NULL)                       \
  X(gk_sample, gk_sample_options, cx, NULL, 1, options, NULL)                                      \
  X(gk_save_npz, gk_npz_options, cx, NULL, NULL, 0, options)                                       \
  X(gk_selected_attention, gk_selected_attention_options, cx, NULL, NULL, NULL, NULL, options,     \
    NULL, NULL)                                                                                    \
  X(gk_set_allocator, gk_allocator_options, cx, CPU, options)                                      \
  X(gk_std, gk_reduce_options, cx, NULL, 1, options, NULL, NULL)                                   \
  X(gk_swiglu_with, gk_swiglu_options, cx, NULL, options, NULL, NULL)                              \
  X(gk_text_stream_create, gk_decode_options, cx, NULL, options, &(gk_text_stream *){0})           \
  X(gk_tokenizer_encode, gk_encode_options, cx, NULL, NULL, 0, options, &(int32_t *){0},           \
    &(size_t){0})                                                                                  \
  X(gk_var, gk_reduce_options, cx, NULL, 1, options, NULL, NULL)

// The library's own symbol of this name, as a program of 0.1 calls it.
#define UNSIZED(name) ((__typeof__(name) *)dlsym(RTLD_DEFAULT, #name))

static char *guard_page;

static int map_pages(void **state) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return -1;
  guard_page = pages + page;
  return mprotect(guard_page, page, PROT_NONE);
}

// `size` bytes that end at the guard page: a copy of `bytes`, or zeros if that is NULL.
static void *guarded(const void *bytes, size_t size) {
  return bytes ? memcpy(guard_page - size, bytes, size) : memset(guard_page - size, 0, size);
}

static size_t padded(size_t size) {
  return (size + 7) / 8 * 8;
}

// The defaults of a later version, which has one more field, with `value` in that field. The
// padding before it is not 0.
static void *with_later_field(size_t own_size, int64_t value) {
  char *options = guarded(NULL, padded(own_size) + sizeof value);
  memset(options + own_size, 0xFF, padded(own_size) - own_size);
  memcpy(options + padded(own_size), &value, sizeof value);
  return options;
}

// ---- Every function ----

static gk_reader *open_any_file(gk_context *cx) {
  gk_reader *reader;
  OK(gk_reader_open(cx, GK_FIXTURES "/sparse_v1.safetensors", &reader));
  return reader;
}

static void assert_options_were_accepted(gk_context *cx, gk_status status) {
  assert_int_equal(status, GK_ERROR_ARGUMENT);
  const char *message = gk_last_error(cx);
  if (!strstr(message, "is missing") && !strstr(message, "is empty")) fail_msg("%s", message);
}

static void plain_names_read_the_first_release_and_no_more(void **state) {
  gk_context *cx = *state;
  gk_reader *reader = open_any_file(cx);
  const void *options;
#define CHECK(name, type, ...)                \
  options = guarded(NULL, type##_first_size); \
  assert_options_were_accepted(cx, UNSIZED(name)(__VA_ARGS__));
  CALLS(CHECK)
#undef CHECK
  gk_reader_close(reader);
}

static void a_later_field_is_refused_only_if_it_is_set(void **state) {
  gk_context *cx = *state;
  gk_reader *reader = open_any_file(cx);
  const void *options;
#define CHECK(name, type, ...)                                                                  \
  options = with_later_field(sizeof(type), 0);                                                  \
  assert_options_were_accepted(cx, name##_sized(__VA_ARGS__, padded(sizeof(type)) + 8));        \
  options = with_later_field(sizeof(type), INT64_C(1) << 56);                                   \
  FAILS(name##_sized(__VA_ARGS__, padded(sizeof(type)) + 8), GK_ERROR_ARGUMENT, LATER_VERSION); \
  FAILS(name##_sized(__VA_ARGS__, 0), GK_ERROR_ARGUMENT, "options need their size");
  CALLS(CHECK)
  LATER_CALLS(CHECK)
#undef CHECK
  gk_reader_close(reader);
}

// ---- Results ----

static void the_fields_that_both_sides_have_take_effect(void **state) {
  gk_context *cx = *state;
  gk_tensor *x = new_floats(cx, CPU, SHAPE(1, 2), FLOATS(1, -2)), *y = NULL;
  gk_tensor *w = new_floats(cx, CPU, SHAPE(1, 2, 2), FLOATS(1, 2, 3, 4));
  gk_tensor *bias = new_floats(cx, CPU, SHAPE(1, 2), FLOATS(10, 1));
  gk_sizes sizes = {.array = (int64_t[]){1}, .count = 1};
  struct {
    gk_gmm_options known;
    double later;
  } all = {{true, bias, GK_ACT_RELU}};

  size_t size = offsetof(gk_gmm_options, bias);
  OK(gk_gmm_sized(cx, x, w, sizes, guarded(&all, size), &y, NULL, size));
  assert_floats(cx, y, FLOATS(-3, -5));
  size = offsetof(gk_gmm_options, act);
  OK(gk_gmm_sized(cx, x, w, sizes, guarded(&all, size), &y, NULL, size));
  assert_floats(cx, y, FLOATS(7, -4));
  OK(gk_gmm_sized(cx, x, w, sizes, guarded(&all, sizeof all), &y, NULL, sizeof all));
  assert_floats(cx, y, FLOATS(7, 0));

  OK(gk_fill(cx, y, gk_real(9)));
  all.later = 0.5;
  FAILS(gk_gmm_sized(cx, x, w, sizes, guarded(&all, sizeof all), &y, NULL, sizeof all),
        GK_ERROR_ARGUMENT, LATER_VERSION);
  assert_floats(cx, y, FLOATS(9, 9));
  OK(UNSIZED(gk_gmm)(cx, x, w, sizes, guarded(&all, gk_gmm_options_first_size), &y, NULL));
  assert_floats(cx, y, FLOATS(7, 0));

  __typeof__(gk_gmm) *by_address = &gk_gmm;
  all.known.act = GK_ACT_NONE;
  OK(by_address(cx, x, w, sizes, guarded(&all, sizeof all.known), &y, NULL));
  assert_floats(cx, y, FLOATS(7, -4));
  RELEASE(x, w, bias, y);
}

static void count_lines(void *count, const char *text, size_t length) {
  ++*(int *)count;
}

static void run_and_close(gk_interpreter *lua, const char *script) {
  if (gk_interpreter_run(lua, "test", script, strlen(script)) != GK_OK) {
    fail_msg("%s", gk_interpreter_error(lua));
  }
  gk_interpreter_close(lua);
}

static void the_interpreter_follows_the_same_rule(void **state) {
  gk_context *cx = *state;
  gk_interpreter *lua;
  int lines = 0;
  gk_interpreter_options all = {
      .no_process = true, .no_debug = true, .print = count_lines, .print_data = &lines};
  OK(UNSIZED(gk_interpreter_create)(cx, guarded(&all, gk_interpreter_options_first_size), &lua));
  run_and_close(lua, "assert(not pcall(os.getenv, 'HOME') and not debug) print()");
  assert_int_equal(lines, 1);

  size_t size = offsetof(gk_interpreter_options, no_debug);
  OK(gk_interpreter_create_sized(cx, guarded(&all, size), &lua, size));
  run_and_close(lua, "assert(not pcall(os.getenv, 'HOME') and debug)");

  size = sizeof all + 8;
  OK(gk_interpreter_create_sized(cx, with_later_field(sizeof all, 0), &lua, size));
  run_and_close(lua, "assert(pcall(os.getenv, 'HOME'))");
  FAILS(gk_interpreter_create_sized(cx, with_later_field(sizeof all, 1), &lua, size),
        GK_ERROR_ARGUMENT, LATER_VERSION);
  assert_null(lua);
}

// ---- Layouts ----

static void released_fields_stay_in_place(void **state) {
#define CHECK(type, last, size) \
  assert_int_equal(offsetof(type, last) + sizeof(__typeof__((type){0}.last)), size);
  OPTIONS(CHECK)
#undef CHECK
}

#if __has_builtin(__builtin_clear_padding)
// In `bytes`, fields are not 0 and padding is.
static void check_added_fields(const char *type, const char *bytes, size_t first_size,
                               size_t size) {
  bool is_sound = size <= padded(first_size) || size % 8 == 0;
  for (size_t at = first_size; at < size; at++) {
    is_sound &= (bytes[at] != 0) == (at >= padded(first_size));
  }
  if (!is_sound) fail_msg("each field that is added to %s must take 8 bytes", type);
}

static void added_fields_neither_use_nor_leave_padding(void **state) {
#define CHECK(type, last, size)                                              \
  {                                                                          \
    type options;                                                            \
    memset(&options, 0xFF, sizeof options);                                  \
    __builtin_clear_padding(&options);                                       \
    check_added_fields(#type, (const char *)&options, size, sizeof options); \
  }
  OPTIONS(CHECK)
#undef CHECK
}
#else
static void added_fields_neither_use_nor_leave_padding(void **state) {
  skip();  // only GCC can tell padding from fields
}
#endif

// A field in a struct's trailing padding would not change its size, so the test also initialises
// every field by position, and the compiler refuses an initialiser that leaves one out.
#pragma GCC diagnostic error "-Wmissing-field-initializers"
#define FROZEN(type, size, ...) assert_int_equal(sizeof((type){__VA_ARGS__}), size)

static void the_other_structs_never_change(void **state) {
  gk_scalar number = {0};
  FROZEN(gk_buffer, 128, NULL, CPU, GK_F32, SHAPE(1), NULL, false, NULL, NULL);
  FROZEN(gk_device, 8, GK_CUDA, 0);
  FROZEN(gk_device_info, 24, NULL, NULL, 0, 0);
  FROZEN(gk_dist_info, 12, 0, 0, 0);
  FROZEN(gk_grad, 24, NULL, GK_GRAD_ADD, NULL);
  FROZEN(gk_layout_shape, 32, 0, 0, 0, 0);
  FROZEN(gk_layout_tensors, 24, NULL, NULL, NULL);
  FROZEN(gk_memory_info, 32, 0, 0, 0, 0);
  FROZEN(gk_metadata_entry, 16, NULL, NULL);
  FROZEN(gk_named_value, 32, NULL, NULL, NULL, NULL);
  FROZEN(gk_operand, 32, NULL, number);
  FROZEN(gk_optimizer_state, 24, NULL, NULL, NULL);
  FROZEN(gk_parameter, 48, NULL, NULL, NULL, NULL, NULL, false, false);
  FROZEN(gk_problem, 24, NULL, NULL, NULL);
  FROZEN(gk_rng_state, 16, 1, 1);
  FROZEN(gk_scalar, 24, true, 0, 0);
  FROZEN(gk_shape, 72, 1, {1});
  FROZEN(gk_sizes, 32, NULL, NULL, NULL, 0);
  FROZEN(gk_sparse_factor, 32, NULL, NULL, NULL, NULL);
  FROZEN(gk_sparse_operand, 32, NULL, number);
  FROZEN(gk_value, 40, GK_VALUE_BOOLEAN, {true}, 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CONTEXT_TEST(plain_names_read_the_first_release_and_no_more),
      CONTEXT_TEST(a_later_field_is_refused_only_if_it_is_set),
      CONTEXT_TEST(the_fields_that_both_sides_have_take_effect),
      CONTEXT_TEST(the_interpreter_follows_the_same_rule),
      cmocka_unit_test(released_fields_stay_in_place),
      cmocka_unit_test(added_fields_neither_use_nor_leave_padding),
      cmocka_unit_test(the_other_structs_never_change),
  };
  return cmocka_run_group_tests(tests, map_pages, NULL);
}
