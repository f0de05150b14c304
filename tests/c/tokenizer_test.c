// Tokenizers through the C interface. tests/spec/runtime/tokenizer_spec.lua has their rules.
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "support.h"

#define IDS(...) (const int32_t[]){__VA_ARGS__}, COUNT(int32_t, __VA_ARGS__)

// "Ā" is the byte 0, and "Ã" and "©" are the two of "é".
static const char FILE_TEXT[] =
    "{'added_tokens': [{'content': '<s>', 'special': true}, {'content': '<t>'}],"
    " 'pre_tokenizer': {'type': 'ByteLevel', 'add_prefix_space': false},"
    " 'decoder': {'type': 'ByteLevel'},"
    " 'post_processor': {'type': 'BertProcessing', 'cls': ['<s>', 6], 'sep': ['<t>', 7]},"
    " 'model': {'vocab': {'s': 0, 't': 1, 'st': 2, 'Ā': 3, 'Ã': 4, '©': 5}, 'merges': ['s t']}}";

static gk_tokenizer *load(gk_context *cx) {
  char path[] = "/tmp/gk-tokenizer-XXXXXX";
  FILE *file = fdopen(mkstemp(path), "w");
  for (const char *at = FILE_TEXT; *at; at++) fputc(*at == '\'' ? '"' : *at, file);
  assert_int_equal(fclose(file), 0);
  gk_tokenizer *tokenizer;
  OK(gk_tokenizer_load(cx, path, &tokenizer));
  unlink(path);
  return tokenizer;
}

static bool encodes(gk_context *cx, const gk_tokenizer *tokenizer, gk_added_tokens added,
                    const int32_t *wanted, size_t wanted_count) {
  int32_t *ids;
  size_t count;
  gk_encode_options options = {added};
  bool is_right =
      gk_tokenizer_encode(cx, tokenizer, "st\0<s><t>st", 9, &options, &ids, &count) == GK_OK &&
      count == wanted_count && memcmp(ids, wanted, count * sizeof *ids) == 0;
  free(ids);
  return is_right;
}

static void text_has_a_length_and_added_tokens_are_chosen(void **state) {
  gk_context *cx = *state;
  gk_tokenizer *tokenizer = load(cx);
  assert_true(encodes(cx, tokenizer, GK_ADDED_ORDINARY, IDS(2, 3, 0, 7)));
  assert_true(encodes(cx, tokenizer, GK_ADDED_ALL, IDS(2, 3, 6, 7)));
  assert_true(encodes(cx, tokenizer, GK_ADDED_NONE, IDS(2, 3, 0, 1)));
  int32_t *ids;
  size_t count;
  OK(gk_tokenizer_encode(cx, tokenizer, NULL, 0, NULL, &ids, &count));
  assert_true(!ids && count == 0);
  FAILS(gk_tokenizer_encode(cx, tokenizer, "sé", 2, NULL, &ids, &count), GK_ERROR_ARGUMENT,
        "0xC3 at offset 1");
  FAILS(gk_tokenizer_encode(cx, tokenizer, "s", 1, &(gk_encode_options){3}, &ids, &count),
        GK_ERROR_ARGUMENT, "got 3");
  gk_tokenizer_release(tokenizer);
  FAILS(gk_tokenizer_load(cx, NULL, &tokenizer), GK_ERROR_ARGUMENT, "the path is missing");
  assert_null(tokenizer);
}

static void the_vocabulary_and_the_template_can_be_read(void **state) {
  gk_tokenizer *tokenizer = load(*state);
  size_t bytes, before, after;
  assert_int_equal(gk_tokenizer_size(tokenizer), 8);
  assert_int_equal(gk_tokenizer_id(tokenizer, "sts", 2), 2);
  assert_int_equal(gk_tokenizer_id(tokenizer, "sts", 3), -1);
  assert_memory_equal(gk_tokenizer_token(tokenizer, 6, &bytes), "<s>", 3);
  assert_int_equal(bytes, 3);
  assert_null(gk_tokenizer_token(tokenizer, -1, &bytes));
  const int32_t *ids = gk_tokenizer_template(tokenizer, &before, &after);
  assert_true(before == 1 && after == 1 && ids[0] == 6 && ids[1] == 7);
  gk_tokenizer_release(tokenizer);
}

static void a_stream_outlives_its_tokenizer(void **state) {
  gk_context *cx = *state;
  gk_tokenizer *tokenizer = load(cx);
  gk_text_stream *stream;
  OK(gk_text_stream_create(cx, tokenizer, &(gk_decode_options){.skip_special = true}, &stream));
  gk_tokenizer_release(tokenizer);
  const char *text;
  size_t bytes;
  OK(gk_text_stream_push(cx, stream, IDS(6, 2, -1, 99, 4), false, &text, &bytes));
  assert_string_equal(text, "st");
  FAILS(gk_text_stream_push(cx, stream, NULL, 1, true, &text, &bytes), GK_ERROR_ARGUMENT, "ids");
  OK(gk_text_stream_push(cx, stream, IDS(5, 3), true, &text, &bytes));
  assert_int_equal(bytes, 3);
  assert_memory_equal(text, "é\0", 4);
  gk_text_stream_release(stream);
}

static void *encode_often(void *tokenizer) {
  gk_context *cx;
  bool is_right = gk_context_create(&cx) == GK_OK;
  for (int i = 0; i < 2000 && is_right; i++) {
    is_right = encodes(cx, tokenizer, GK_ADDED_ALL, IDS(2, 3, 6, 7));
  }
  gk_context_release(cx);
  return is_right ? tokenizer : NULL;
}

static void threads_share_a_tokenizer(void **state) {
  gk_tokenizer *tokenizer = load(*state);
  pthread_t threads[4];
  for (int i = 0; i < 4; i++) {
    assert_int_equal(pthread_create(&threads[i], NULL, encode_often, tokenizer), 0);
  }
  for (int i = 0; i < 4; i++) {
    void *result = NULL;
    pthread_join(threads[i], &result);
    assert_non_null(result);
  }
  gk_tokenizer_release(tokenizer);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CONTEXT_TEST(text_has_a_length_and_added_tokens_are_chosen),
      CONTEXT_TEST(the_vocabulary_and_the_template_can_be_read),
      CONTEXT_TEST(a_stream_outlives_its_tokenizer),
      CONTEXT_TEST(threads_share_a_tokenizer),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
