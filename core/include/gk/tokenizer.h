// Text to token ids and back, by the BPE tokenizer in a Hugging Face tokenizer.json. Text is UTF-8
// with a length, and may hold zeros. A tokenizer never changes and belongs to no context, so
// threads can share it.
#ifndef GK_TOKENIZER_H
#define GK_TOKENIZER_H

#include "gk/options.h"

typedef struct gk_tokenizer gk_tokenizer;

// `path` is a tokenizer.json or its folder. A step or a field that gk lacks is refused by name.
GK_API gk_status gk_tokenizer_load(gk_context *cx, const char *path, gk_tokenizer **out);
GK_API gk_tokenizer *gk_tokenizer_retain(gk_tokenizer *tokenizer);
GK_API void gk_tokenizer_release(gk_tokenizer *tokenizer);  // NULL is ignored

// ---- The vocabulary. Tokens are spelt as in the file, and results live with the tokenizer. ----

GK_API size_t gk_tokenizer_size(const gk_tokenizer *tokenizer);  // the highest id, plus 1

// -1 and NULL if there is no such token. No zero follows a token's bytes.
GK_API int32_t gk_tokenizer_id(const gk_tokenizer *tokenizer, const char *token, size_t bytes);
GK_API const char *gk_tokenizer_token(const gk_tokenizer *tokenizer, int32_t id, size_t *bytes);

// The ids that the file's post-processor puts around one text, such as a start token: `*before`
// ids, and then `*after`.
GK_API const int32_t *gk_tokenizer_template(const gk_tokenizer *tokenizer, size_t *before,
                                            size_t *after);

// ---- Encoding ----

// Which of the file's added tokens are found in a text. The spelling of any other is plain text.
typedef enum { GK_ADDED_ORDINARY, GK_ADDED_ALL, GK_ADDED_NONE } gk_added_tokens;

typedef struct {
  int64_t added;  // a gk_added_tokens; by default, those that are not special
} gk_encode_options;

// Adds no start or end token. The caller gives `*ids` to free(); it is NULL if there are none.
GK_WITH_OPTIONS(gk_tokenizer_encode, (cx, tokenizer, text, bytes, options, ids, count),
                gk_context *cx, const gk_tokenizer *tokenizer, const char *text, size_t bytes,
                const gk_encode_options *options, int32_t **ids, size_t *count);

// ---- Decoding. An id that has no token gives no text. ----

typedef struct {
  int64_t skip_special;  // a flag: special tokens give no text
} gk_decode_options;

// Decodes ids as they come. It keeps its tokenizer alive, and serves one thread at a time.
typedef struct gk_text_stream gk_text_stream;

GK_WITH_OPTIONS(gk_text_stream_create, (cx, tokenizer, options, out), gk_context *cx,
                gk_tokenizer *tokenizer, const gk_decode_options *options, gk_text_stream **out);
GK_API void gk_text_stream_release(gk_text_stream *stream);  // NULL is ignored

// Takes more ids, and gives the new text that no later id can change, in whole characters. With
// `finish` it gives all the rest and starts afresh, so one such call decodes a whole sequence. The
// text has a closing zero, and lasts until the stream's next call. A call that fails takes no id.
GK_API gk_status gk_text_stream_push(gk_context *cx, gk_text_stream *stream, const int32_t *ids,
                                     size_t count, bool finish, const char **text, size_t *bytes);

#endif
