// Split-KV decoding gives each row to one unit, and has room for the items of any lengths.
#include "ops/paged_attention/schedule.h"
#include "support.h"

enum { MOST_HEADS = 3 * 40, MOST_QUERIES = 40 };

static int32_t below(uint64_t *seed, int32_t limit) {
  *seed = *seed * 6364136223846793005U + 1442695040888963407U;
  return (int32_t)(*seed >> 33) % limit;
}

static void check_rows(const paged_attention_args *args) {
  const unit_shape shape = shape_units(args);
  uint8_t taken[MOST_HEADS][MOST_QUERIES] = {{0}};
  assert_int_equal(shape.count, args->batch * (int32_t)shape.per_sequence.value);
  for (int32_t number = 0; number < (int32_t)shape.per_sequence.value; number++) {
    const work_unit unit = unit_at(args, &shape, 0, number);
    for (int32_t row = 0, head, query; row < 2 * UNIT_ROWS; row++) {
      if (!unit_row(&shape, &unit, row, &head, &query)) continue;
      assert_in_range(row, 0, UNIT_ROWS - 1);
      assert_in_range(head, 0, args->heads - 1);
      assert_in_range(query, 0, args->queries - 1);
      assert_int_equal(head / shape.group, unit.head / shape.group);
      if (lists_blocks(args)) assert_int_equal(query, unit.query);
      taken[head][query]++;
    }
  }
  for (int32_t i = 0; i < args->heads * args->queries; i++) {
    assert_int_equal(taken[i / args->queries][i % args->queries], 1);
  }
}

static void each_row_has_one_unit(void **state) {
  (void)state;
  uint64_t seed = 1;
  for (int trial = 0; trial < 1000; trial++) {
    paged_attention_args args = {.batch = 1 + below(&seed, 5)};
    args.kv_heads = 1 + below(&seed, 3);
    args.heads = args.kv_heads * (1 + below(&seed, MOST_HEADS / 3));
    args.queries = 1 + below(&seed, MOST_QUERIES);
    const int32_t layouts[] = {0, 1, args.kv_heads, args.heads};
    args.layout.batch = layouts[below(&seed, 4)];
    check_rows(&args);
  }
}

static void the_items_have_room(void **state) {
  (void)state;
  uint64_t seed = 2;
  for (int trial = 0; trial < 3000; trial++) {
    const int32_t units = 1 + below(&seed, 16), batch = 1 + below(&seed, 63);
    const int32_t wanted = 1 + below(&seed, 1100), longest = 1 << below(&seed, 20);
    int32_t rounds[64], total = 0, items = 0;
    for (int32_t i = 0; i < batch; i++) {
      total += rounds[i] = trial % 2 ? longest : below(&seed, longest + 1) >> below(&seed, 8);
    }
    const float rate = (float)wanted / (float)units / (float)max64(total, 1);
    for (int32_t i = 0; i < batch; i++) items += units * count_splits(rounds[i], rate);
    assert_in_range(items, units * batch, most_items(units * batch, wanted));
  }
}

static void equal_lengths_fill_the_device(void **state) {
  (void)state;
  for (int32_t rounds = 33; rounds < 5000; rounds++) {
    assert_int_equal(count_splits(rounds, 132.F / 4 / (float)rounds), 33);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(each_row_has_one_unit),
      cmocka_unit_test(the_items_have_room),
      cmocka_unit_test(equal_lengths_fill_the_device),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
