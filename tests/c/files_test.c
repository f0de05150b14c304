// What only a C host sees of files: listing, destinations, a reader's lifetime, and JSON trees.
#include <fcntl.h>
#include <glob.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "gk.h"
#include "gk/bindings.h"

// It needs the headers above.
#include <cmocka.h>

#define OK(call) assert_int_equal(call, GK_OK)
#define INDEX "m.index.json"
#define FIRST_SHARD "m-00001-of-00002.safetensors"
#define SECOND_SHARD "m-00002-of-00002.safetensors"

static const gk_device CPU = {GK_CPU, 0};
static const float VALUES[] = {0, 1, 2, 3, 4, 5};

typedef struct {
  gk_context *cx;
  gk_tensor *matrix;
  gk_reader *reader;
  char folder[32];
} fixture;

// Enters a new folder, and opens a checkpoint there whose two shards hold "a" and "b".
static int set_up(void **state) {
  fixture *f = malloc(sizeof *f);
  *state = f;
  if (!f) return -1;
  *f = (fixture){.folder = "/tmp/gk-files-XXXXXX"};
  if (!mkdtemp(f->folder) || chdir(f->folder) != 0) return -1;
  OK(gk_context_create(&f->cx));
  OK(gk_empty(f->cx, CPU, GK_F32, (gk_shape){2, {2, 3}}, &f->matrix));
  OK(gk_tensor_write(f->cx, f->matrix, VALUES, sizeof VALUES));
  gk_named_value tensors[] = {{"b", f->matrix}, {"a", f->matrix}};
  gk_save_options options = {&(gk_metadata_entry){"step", "3"}, 1, sizeof VALUES};
  OK(gk_save_safetensors(f->cx, INDEX, tensors, 2, &options));
  OK(gk_reader_open(f->cx, INDEX, &f->reader));
  return 0;
}

static int tear_down(void **state) {
  fixture *f = *state;
  gk_reader_close(f->reader);
  gk_tensor_release(f->matrix);
  gk_context_release(f->cx);
  unlink(INDEX);
  unlink(FIRST_SHARD);
  unlink(SECOND_SHARD);
  int status = chdir("/") || rmdir(f->folder);
  free(f);
  return status;
}

static void assert_failure(fixture *f, gk_status got, gk_status want, const char *text) {
  assert_int_equal(got, want);
  assert_non_null(strstr(gk_last_error(f->cx), text));
}

static void lists_without_opening_shards(void **state) {
  fixture *f = *state;
  unlink(FIRST_SHARD);
  assert_int_equal(gk_reader_count(f->reader), 2);
  assert_string_equal(gk_reader_name(f->reader, 0), "a");
  assert_null(gk_reader_name(f->reader, 2));
  assert_true(gk_reader_has(f->reader, "b") && !gk_reader_has(f->reader, "c"));
  assert_string_equal(gk_reader_metadata(f->reader, "step"), "3");
  assert_null(gk_reader_next_key(f->reader, "step"));

  gk_dtype dtype;
  gk_shape shape;
  assert_failure(f, gk_reader_describe(f->cx, f->reader, "a", &dtype, &shape), GK_ERROR_FILE,
                 FIRST_SHARD);
  OK(gk_reader_describe(f->cx, f->reader, "b", &dtype, &shape));
  assert_true(dtype == GK_F32 && shape.rank == 2 && shape.size[0] == 2 && shape.size[1] == 3);
}

static void reads_into_a_strided_destination(void **state) {
  fixture *f = *state;
  gk_tensor *columns, *view = NULL;
  OK(gk_empty(f->cx, CPU, GK_F64, (gk_shape){2, {3, 2}}, &columns));
  OK(gk_transpose(f->cx, columns, 0, 1, &view));
  gk_read_options options = {true, GK_F64};
  assert_failure(f, gk_reader_read(f->cx, f->reader, "a", CPU, &options, &columns),
                 GK_ERROR_ARGUMENT, "must have shape [2, 3]");
  OK(gk_reader_read(f->cx, f->reader, "a", CPU, &options, &view));
  const double want[] = {0, 3, 1, 4, 2, 5};
  assert_memory_equal(gk_tensor_data(columns), want, sizeof want);
  gk_tensor_release(view);
  gk_tensor_release(columns);
}

static void notices_a_shard_that_changes(void **state) {
  fixture *f = *state;
  OK(gk_reader_describe(f->cx, f->reader, "a", NULL, NULL));
  OK(gk_reader_describe(f->cx, f->reader, "b", NULL, NULL));
  assert_int_equal(truncate(FIRST_SHARD, 20) | truncate(SECOND_SHARD, 20), 0);
  gk_tensor *t = NULL;
  assert_failure(f, gk_reader_read(f->cx, f->reader, "b", CPU, NULL, &t), GK_ERROR_FILE,
                 "truncated");
  assert_failure(f, gk_reader_read(f->cx, f->reader, "a", CPU, NULL, &t), GK_ERROR_FILE,
                 "has changed");
  assert_null(t);
}

static void refuses_a_name_twice(void **state) {
  fixture *f = *state;
  gk_named_value tensors[] = {{"w", f->matrix}, {"x", f->matrix}, {"w", f->matrix}};
  assert_failure(f, gk_save_safetensors(f->cx, "t", tensors, 3, NULL), GK_ERROR_ARGUMENT,
                 "two tensors are named \"w\"");
}

static void names_a_later_version(void **state) {
  fixture *f = *state;
  FILE *file = fopen(INDEX, "w");
  assert_non_null(file);
  fputs("{\"metadata\": {\"gk:w\": \"sparse/2\"}, \"weight_map\": {}}", file);
  fclose(file);
  gk_reader_close(f->reader);
  OK(gk_reader_open(f->cx, INDEX, &f->reader));
  assert_int_equal(gk_reader_kind(f->reader, "w"), GK_STORED_UNKNOWN);
  gk_sparse *s = NULL;
  assert_failure(f, gk_reader_read_sparse(f->cx, f->reader, "w", CPU, NULL, &s), GK_ERROR_FILE,
                 "sparse/2, which this version of gk cannot read");
}

// An array is a stream, which starts again for a second read or after another array's.
static void reads_an_npz_file_in_any_order(void **state) {
  fixture *f = *state;
  gk_tensor *row = NULL;
  OK(gk_select(f->cx, f->matrix, 0, 1, &row));
  gk_named_value tensors[] = {{"whole", f->matrix}, {"row", row}};
  OK(gk_save_npz(f->cx, "m.npz", tensors, 2, &(gk_npz_options){.compress = true}));
  gk_tensor_release(row);
  gk_reader_close(f->reader);
  OK(gk_reader_open(f->cx, "m.npz", &f->reader));
  assert_int_equal(unlink("m.npz"), 0);
  for (const char *order = "wwrwr"; *order; order++) {
    gk_tensor *t = NULL;
    OK(gk_reader_read(f->cx, f->reader, *order == 'w' ? "whole" : "row", CPU, NULL, &t));
    size_t skipped = *order == 'w' ? 0 : 3;
    assert_memory_equal(gk_tensor_data(t), VALUES + skipped, (6 - skipped) * sizeof *VALUES);
    gk_tensor_release(t);
  }
}

static void reads_json(void **state) {
  fixture *f = *state;
  FILE *file = fopen(INDEX, "w");
  assert_non_null(file);
  fputs("{\"n\": 9007199254740993, \"list\": [1e-6, true, null, \"\\u00e9\"]}", file);
  fclose(file);
  gk_json *root;
  OK(gk_json_read(f->cx, INDEX, &root));
  assert_true(root->kind == GK_JSON_OBJECT && root->count == 2);
  assert_string_equal(root->items[0].key, "n");
  assert_int_equal(root->items[0].number.integer, 9007199254740993);
  const gk_json *list = root->items[1].items;
  assert_true(!list[0].number.is_integer && list[0].number.real == 1e-6);
  assert_true(list[1].kind == GK_JSON_BOOLEAN && list[1].number.integer == 1);
  assert_int_equal(list[2].kind, GK_JSON_NULL);
  assert_string_equal(list[3].text, "\xC3\xA9");
  gk_json_release(root);
  assert_failure(f, gk_json_read(f->cx, "absent", &root), GK_ERROR_FILE, "absent: cannot open");
}

// ---- Killed saves. libgk's calls of unlink and rename come here, and can end the process. ----

#define KILLED 9

static int calls_left = -1;
static int pause_pipe = -1;  // if it is set, the process says so there and pauses, and does not end

static void count_call(void) {
  if (calls_left < 0 || calls_left-- > 0) return;
  if (pause_pipe < 0 || write(pause_pipe, "", 1) != 1) _exit(KILLED);
  usleep(50000);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's are reserved
GK_API int unlink(const char *path) {
  count_call();
  return unlinkat(AT_FDCWD, path, 0);
}

GK_API int rename(const char *from, const char *to) {
  count_call();
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

// Saves a tensor to each shard in a child process, which dies after so many calls; -1 is never.
static pid_t start_save(const fixture *f, size_t shards, int calls) {
  pid_t child = fork();
  if (child != 0) return child;
  const gk_named_value tensors[] = {{"a", f->matrix}, {"b", f->matrix}, {"c", f->matrix}};
  calls_left = calls;
  _exit(gk_save_safetensors(f->cx, INDEX, tensors, shards, &(gk_save_options){.shard_bytes = 1}) !=
        GK_OK);
}

static bool finishes(pid_t child) {
  int status;
  assert_int_equal(waitpid(child, &status, 0), child);
  assert_true(WIFEXITED(status) && WEXITSTATUS(status) != 1);
  return WEXITSTATUS(status) != KILLED;
}

static bool saves_within(const fixture *f, size_t shards, int calls) {
  return finishes(start_save(f, shards, calls));
}

static size_t count_files(const char *pattern) {
  glob_t found = {0};
  size_t count = glob(pattern, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
  globfree(&found);
  return count;
}

static void assert_whole(const fixture *f) {
  gk_reader *reader;
  OK(gk_reader_open(f->cx, INDEX, &reader));
  for (size_t i = 0; i < gk_reader_count(reader); i++) {
    OK(gk_reader_describe(f->cx, reader, gk_reader_name(reader, i), NULL, NULL));
  }
  gk_reader_close(reader);
}

// The second kill can fall while the first is being cleared up.
static void clears_up_after_kills_at_any_step(void **state) {
  fixture *f = *state;
  int calls = 0;
  for (bool has_finished = false; !has_finished; calls++) {
    for (int later_calls = 0; later_calls < 6; later_calls++) {
      has_finished = saves_within(f, 3, calls);
      assert_whole(f);
      saves_within(f, 1, later_calls);
      assert_whole(f);
      assert_true(saves_within(f, 2, -1));
      assert_int_equal(count_files("*"), 3);
      assert_int_equal(count_files(".gk*"), 0);
    }
  }
  assert_true(calls > 6);  // four renames, and two old shards
  saves_within(f, 0, -1);  // leaves no shard for tear_down
}

static void a_second_save_waits_for_the_first(void **state) {
  fixture *f = *state;
  for (int calls = 0; calls < 6; calls++) {
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    pause_pipe = ends[1];
    pid_t first = start_save(f, 3, calls);
    pause_pipe = -1;
    close(ends[1]);
    assert_int_equal(read(ends[0], &(char){0}, 1), 1);
    close(ends[0]);
    assert_true(saves_within(f, 2, -1));
    assert_true(finishes(first));
    assert_whole(f);
    assert_int_equal(count_files("*-of-00002*"), 2);
    assert_int_equal(count_files("*") + count_files(".gk*"), 3);
  }
  saves_within(f, 0, -1);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(lists_without_opening_shards),
      TEST(reads_into_a_strided_destination),
      TEST(notices_a_shard_that_changes),
      TEST(refuses_a_name_twice),
      TEST(names_a_later_version),
      TEST(reads_an_npz_file_in_any_order),
      TEST(reads_json),
      TEST(clears_up_after_kills_at_any_step),
      TEST(a_second_save_waits_for_the_first),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
