// The input is a tokenizer.json, a zero byte and a text. The file is refused or loads. Then the
// text is refused or gives ids that have tokens, and any ids give the same text whole and streamed.
#include "fuzz.h"

static void check_stream(gk_tokenizer *tokenizer, const int32_t *ids, size_t count, bool skips) {
  gk_context *cx = trial_context();
  gk_text_stream *whole, *single;
  gk_decode_options options = {skips};
  CHECK(gk_text_stream_create(cx, tokenizer, &options, &whole) == GK_OK);
  CHECK(gk_text_stream_create(cx, tokenizer, &options, &single) == GK_OK);
  const char *text, *piece;
  size_t bytes, piece_bytes, done = 0;
  CHECK(gk_text_stream_push(cx, whole, ids, count, true, &text, &bytes) == GK_OK);
  for (size_t i = 0; i <= count; i++) {
    const int32_t *id = i < count ? &ids[i] : NULL;
    CHECK(gk_text_stream_push(cx, single, id, id != NULL, !id, &piece, &piece_bytes) == GK_OK);
    CHECK(piece_bytes <= bytes - done && memcmp(piece, text + done, piece_bytes) == 0);
    CHECK((*piece & 0xC0) != 0x80 && piece[piece_bytes] == 0);
    done += piece_bytes;
  }
  CHECK(done == bytes);
  gk_text_stream_release(whole);
  gk_text_stream_release(single);
}

static void try_text(gk_tokenizer *tokenizer, const uint8_t *text, size_t bytes) {
  for (int added = GK_ADDED_ORDINARY; added <= GK_ADDED_NONE; added++) {
    int32_t *ids;
    size_t count, length;
    gk_status status = gk_tokenizer_encode(trial_context(), tokenizer, (const char *)text, bytes,
                                           &(gk_encode_options){added}, &ids, &count);
    CHECK(status == GK_OK || (status == GK_ERROR_ARGUMENT && !ids));
    CHECK(ids || count == 0);
    for (size_t i = 0; i < count; i++) CHECK(gk_tokenizer_token(tokenizer, ids[i], &length));
    check_stream(tokenizer, ids, count, added == GK_ADDED_ALL);
    free(ids);
  }
  int32_t ids[64];
  size_t count = bytes < 64 ? bytes : 64;
  for (size_t i = 0; i < count; i++) ids[i] = text[i] % 16 - 1;
  check_stream(tokenizer, ids, count, false);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  size_t file_bytes = strnlen((const char *)data, size), start = file_bytes + (file_bytes < size);
  append("tokenizer.json", data, file_bytes);
  gk_tokenizer *tokenizer;
  if (succeeds(gk_tokenizer_load(trial_context(), in_folder(""), &tokenizer))) {
    try_text(tokenizer, data + start, size - start);
    gk_tokenizer_release(tokenizer);
    loaded_values++;
  }
  empty_folder();
  return 0;
}
