// GroupNorm's GPU tilings, checked on the host: the threads cover each vector of an image exactly
// once, each knows the right channels, and the blocks stay within the device's limits.
#include "ops/group_norm/tiling.h"

#include "support.h"

enum { ROUNDS = 600 };

static const tiling_limits HOPPER = {1, true, 132, 227 << 10, 16, true};

static int64_t below(uint64_t *seed, int64_t limit) {
  *seed = *seed * 6364136223846793005U + 1442695040888963407U;
  return (int64_t)(*seed >> 33) % limit;
}

static void check_thread(const image_layout *image, int elements, thread_tile s, uint8_t *visits) {
  for (int step = 0; step < s.steps; step++) {
    int64_t vector = s.first + step * s.stride, element = vector * elements;
    assert_int_equal(element / (image->pixels * image->channels), s.sample);
    assert_int_equal((image->planar ? element / image->pixels : element) % image->channels,
                     s.first_channel + (int64_t)s.column * (image->planar ? 1 : elements));
    visits[vector]++;
  }
}

static void check_cover(const image_layout *image, const image_tiling *t) {
  int64_t vectors = image->samples * image->pixels * image->channels / t->vector;
  uint8_t *visits = test_calloc((size_t)vectors, 1);
  assert_in_range(t->threads, 32, TILE_THREADS);
  for (uint32_t block = 0; block < t->blocks; block++) {
    for (int thread = 0; thread < t->threads; thread++) {
      thread_tile s = thread_tile_of(t, block, (uint32_t)thread);
      assert_in_range(s.steps, 0, t->steps);
      assert_in_range(s.channels, 1, t->threads >> t->channel_team);
      check_thread(image, t->vector, s, visits);
    }
  }
  for (int64_t i = 0; i < vectors; i++) assert_int_equal(visits[i], 1);
  test_free(visits);
}

// Returns whether the image has such tiles.
static bool check_small_groups(const image_layout *image, const tiling_limits *limits) {
  group_tiling t;
  if (!plan_small_groups(image, limits, &t)) return false;
  int elements = 16 / dtype_size(image->dtype);
  int64_t vectors = image->samples * image->pixels * image->channels / elements;
  uint8_t *visits = test_calloc((size_t)vectors, 1);
  assert_in_range(t.threads, image->width, SMALL_THREADS);
  for (uint32_t block = 0; block < image->samples * image->groups; block++) {
    bool earlier_ones_read = true;
    for (uint32_t thread = 0; thread < t.threads; thread++) {
      thread_tile s = thread_tile_of_group(&t, block, thread);
      assert_in_range(s.steps, 0, earlier_ones_read ? SMALL_STEPS : 0);
      assert_int_equal(s.first_channel, block % image->groups * image->width);
      assert_int_equal(s.channels, image->width);
      check_thread(image, elements, s, visits);
      earlier_ones_read = s.steps > 0;
    }
  }
  for (int64_t i = 0; i < vectors; i++) assert_int_equal(visits[i], 1);
  test_free(visits);
  return true;
}

// Returns whether the image has such tiles.
static bool check_tiny_groups(const image_layout *image, const tiling_limits *limits) {
  group_tiling t;
  if (!plan_tiny_groups(image, limits, &t)) return false;
  int elements = t.is_scalar ? 1 : 16 / dtype_size(image->dtype);
  int64_t vectors = image->samples * image->pixels * image->channels / elements;
  uint8_t *visits = test_calloc((size_t)vectors, 1);
  assert_in_range(t.threads, 1, 32);
  assert_int_equal(t.threads & (t.threads - 1), 0);
  for (uint32_t team = 0; team < image->samples * image->groups; team++) {
    for (uint32_t member = 0; member < t.threads; member++) {
      thread_tile s = thread_tile_of_group(&t, team, member);
      assert_in_range(s.steps, member == 0, SMALL_STEPS);
      check_thread(image, elements, s, visits);
    }
  }
  for (int64_t i = 0; i < vectors; i++) assert_int_equal(visits[i], 1);
  test_free(visits);
  return true;
}

// All blocks of a persistent grid must run at once, and each must keep its part in every round.
static void check_grid(const image_tiling *t, const tiling_limits *limits) {
  int each = (int)ceil_div(t->first_wave, limits->sm_count);
  int warps = (int)ceil_div(each * t->threads / 32, 4);
  assert_in_range(each * (t->shared_bytes + STATIC_BYTES + 1024), 1, limits->shared_bytes + 1024);
  assert_in_range(warps * ONE_PASS_REGISTERS(limits->inputs, true), 1, 512);
  assert_in_range(t->first_wave, 1, t->blocks);
  assert_int_equal(t->first_wave % t->parts.value, 0);
  assert_in_range(t->parts.value, 1, MESSAGES_PER_LANE << t->group_team);
  assert_in_range(t->groups << t->group_team, 1, t->threads);
  assert_in_range(t->columns, 1, t->planar ? 256 : 128);
  assert_in_range(t->row_threads, 1, t->planar ? 128 : 256);
}

static void random_images_are_covered_once(void **state) {
  uint64_t seed = 1;
  int in_clusters = 0, in_registers = 0, in_teams = 0;
  for (int round = 0; round < ROUNDS; round++) {
    image_layout image = {.dtype = below(&seed, 2) ? GK_F32 : GK_BF16};
    image.planar = below(&seed, 2);
    image.samples = 1 + below(&seed, 3);
    image.pixels = (1 + below(&seed, 40)) << below(&seed, 4);
    image.groups = 1 << below(&seed, 5);
    image.width = 1 + below(&seed, 40);
    image.channels = image.groups * image.width;
    tiling_limits limits = HOPPER;
    limits.inputs += (int)below(&seed, 2);
    limits.aligned = below(&seed, 8) > 0;
    limits.shared_bytes >>= below(&seed, 4);
    if (round % 2) limits.sm_count = 1 + (int)below(&seed, 12), limits.largest_cluster = 1;
    if (round % 8 == 7) image.samples *= 20, image.pixels = 1 + below(&seed, 16);

    in_registers += check_small_groups(&image, &limits);
    in_teams += check_tiny_groups(&image, &limits);
    image_tiling t = plan_two_passes(&image, &limits);
    assert_in_range(t.threads, 32, STREAM_THREADS);
    check_cover(&image, &t);
    t = plan_second_pass(&image, &t);
    check_cover(&image, &t);
    if (!plan_one_pass(&image, &limits, true, &t)) continue;
    check_cover(&image, &t);
    assert_in_range(t.shared_bytes, 1, limits.shared_bytes);
    if (t.on_grid) {
      check_grid(&t, &limits);
    } else {
      assert_in_range(t.parts.value, 1, limits.largest_cluster);
    }
    assert_int_equal(t.groups * image.width, t.columns * t.spread);
    for (uint32_t channel = 0; channel < (uint32_t)t.threads; channel++) {
      assert_int_equal(group_in_slab(&t, channel), channel / image.width);
    }
    in_clusters += !t.on_grid && t.parts.value > 1;
  }
  assert_true(in_clusters > ROUNDS / 20);
  assert_true(in_registers > ROUNDS / 20);
  assert_true(in_teams > ROUNDS / 50);
}

static void large_images_fit_a_persistent_grid(void **state) {
  uint64_t seed = 2;
  int on_grid = 0, covered = 0;
  for (int round = 0; round < ROUNDS; round++) {
    image_layout image = {below(&seed, 2) ? GK_F32 : GK_BF16, below(&seed, 2), 1 + below(&seed, 9)};
    image.pixels = 8 * (500 + below(&seed, 4000)) << below(&seed, 4);
    image.groups = 1 << below(&seed, 6);
    image.width = 1 + below(&seed, round % 3 ? 40 : 400);
    if (image.width > 40) image.pixels = image.pixels / 64 * 8;
    image.channels = image.groups * image.width;
    tiling_limits limits = HOPPER;
    limits.inputs += (int)below(&seed, 2);
    limits.sm_count -= (int)below(&seed, 2) * (int)below(&seed, 116);
    image_tiling t;
    if (!plan_one_pass(&image, &limits, round % 2, &t) || !t.on_grid) continue;
    check_grid(&t, &limits);
    if (on_grid++ % 8 == 0 && image.samples * image.pixels * image.channels < 30 << 20) {
      check_cover(&image, &t);
      covered++;
    }
  }
  assert_true(on_grid > ROUNDS / 10 && covered > 2);
}

static void registers_hold_a_group_of_at_most_64_kib(void **state) {
  for (int planar = 0; planar < 2; planar++) {
    for (int64_t width = 8; width <= TILE_THREADS; width *= 2) {
      image_layout image = {GK_BF16, planar, 1, (32 << 10) / width, 2 * width, 2, width};
      assert_true(check_small_groups(&image, &HOPPER));
      image.pixels += 8;
      assert_false(check_small_groups(&image, &HOPPER));
    }
  }
  image_layout many_tiny_groups = {GK_F32, false, 8192, 1, 512, 32, 16};
  assert_false(check_small_groups(&many_tiny_groups, &HOPPER));
  image_layout past_32_bits = {GK_BF16, false, 1 << 22, 256, 1280, 32, 40};
  assert_false(check_small_groups(&past_32_bits, &HOPPER));
}

static void the_last_thread_of_a_huge_image_ends_on_its_last_vector(void **state) {
  image_layout image = {GK_F16, false, 3, 1LL << 33, 128, 32, 4};
  image_tiling t = plan_two_passes(&image, &HOPPER);
  thread_tile s = thread_tile_of(&t, (uint32_t)t.blocks - 1, (uint32_t)t.threads - 1);
  assert_int_equal(s.first + (s.steps - 1) * s.stride, (3LL << 33) * 16 - 1);
}

static void every_group_width_of_a_unet_takes_one_pass_in_whole_vectors(void **state) {
  static const int64_t WIDTHS[] = {4, 8, 10, 16, 20, 30, 40, 60, 80};
  for (size_t i = 0; i < sizeof WIDTHS / sizeof *WIDTHS; i++) {
    image_layout image = {GK_BF16, false, 2, 1024, 32 * WIDTHS[i], 32, WIDTHS[i]};
    for (tiling_limits limits = HOPPER; limits.inputs <= 2; limits.inputs++) {
      image_tiling t;
      assert_true(plan_one_pass(&image, &limits, false, &t));
      assert_int_equal(t.vector, 8);
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(random_images_are_covered_once),
      cmocka_unit_test(large_images_fit_a_persistent_grid),
      cmocka_unit_test(registers_hold_a_group_of_at_most_64_kib),
      cmocka_unit_test(the_last_thread_of_a_huge_image_ends_on_its_last_vector),
      cmocka_unit_test(every_group_width_of_a_unet_takes_one_pass_in_whole_vectors),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
