// Ids to text. The library's decoders work on a whole list of tokens. The orders in which files
// use them can also be run a token at a time, and any other order is refused.
#include "text/tokenizer.h"

#define REPLACEMENT_CHARACTER "\xEF\xBF\xBD"

// ---- Reading ----

enum { STAGE_NONE, STAGE_REPLACE, STAGE_BYTES, STAGE_FUSE, STAGE_STRIP };

static void enter_stage(const section *s, decoder *d, int stage) {
  // Strip works on each token, unless they have been joined.
  bool is_joined = d->stage == STAGE_FUSE || d->bytes == BYTES_LEVEL;
  SECTION_REQUIRE(s, stage > d->stage && (stage != STAGE_STRIP || is_joined),
                  "it is not supported in this place; the order is %s",
                  "Replace or Metaspace, ByteLevel or ByteFallback, Fuse, Strip");
  d->stage = stage;
}

static void read_replacement(const section *s, decoder *d, span from, span to) {
  enter_stage(s, d, STAGE_REPLACE);
  add_text(s->op, &d->from, from);
  add_text(s->op, &d->to, to);
}

static void read_stage(const section *s, void *target) {
  decoder *d = target;
  span mark;
  prepend_scheme scheme;
  if (has_type(s, "Replace", WORDS("pattern", "content"))) {
    bool is_regex;
    span from = pattern_field(s, &is_regex);
    SECTION_REQUIRE(s, !is_regex, "a pattern that is a %s is not supported", "Regex");
    read_replacement(s, d, from, text_field(s, "content"));
  } else if (is_metaspace(s, &mark, &scheme)) {
    read_replacement(s, d, mark, span_of(" "));
    d->drops_in_first = scheme != PREPEND_NEVER;
  } else if (is_byte_level(s) || has_type(s, "ByteFallback", WORDS("type"))) {
    enter_stage(s, d, STAGE_BYTES);
    d->bytes = is_byte_level(s) ? BYTES_LEVEL : BYTES_FALLBACK;
  } else if (has_type(s, "Fuse", WORDS("type"))) {
    enter_stage(s, d, STAGE_FUSE);
  } else if (has_type(s, "Strip", WORDS("content", "start", "stop"))) {
    enter_stage(s, d, STAGE_STRIP);
    add_text(s->op, &d->stripped, character_field(s, "content"));
    d->strip_count = as_id(s, "start", optional_field(s, "start"));
    int32_t stop = as_id(s, "stop", optional_field(s, "stop"));
    SECTION_REQUIRE(s, stop == 0, "a stop of %d is not supported", stop);
  } else {
    refuse_type(s);
  }
}

void read_decoder(const section *file, decoder *d) {
  const gk_json *json = optional_field(file, "decoder");
  d->adds_spaces = !json;
  read_sequence(file, "decoder", json, "decoders", read_stage, d);
}

// ---- Streams ----

// What a failed call puts back.
typedef struct {
  bool has_begun;
  int32_t strip_count;  // still to go
  size_t done;          // how many of the stream's bytes have become text
} progress;

struct gk_text_stream {
  gk_tokenizer *tokenizer;
  bool skips_special;
  progress progress;
  array bytes;  // that tokens stand for, from the first that had not become text before this call
  array replaced;  // one token
  array text;
};

static span waiting_bytes(const gk_text_stream *s) {
  return span_part(array_text(&s->bytes), s->progress.done, s->bytes.bytes);
}

static void emit(op_frame *op, gk_text_stream *s, span text) {
  span stripped = array_text(&s->tokenizer->decoder.stripped);
  for (; s->progress.strip_count > 0 && span_starts(text, stripped); s->progress.strip_count--) {
    text = span_part(text, stripped.bytes, text.bytes);
  }
  if (text.bytes > 0) s->progress.strip_count = 0;
  add_text(op, &s->text, text);
}

// Byte-level: each broken start of a character becomes one U+FFFD.
static void emit_characters(op_frame *op, gk_text_stream *s, bool is_last) {
  while (s->progress.done < s->bytes.bytes) {
    span waiting = waiting_bytes(s);
    size_t bytes = valid_bytes(waiting);
    if (bytes > 0) {
      emit(op, s, span_part(waiting, 0, bytes));
    } else {
      bytes = partial_bytes(waiting);
      if (bytes == waiting.bytes && !is_last) return;
      emit(op, s, span_of(REPLACEMENT_CHARACTER));
    }
    s->progress.done += bytes > 0 ? bytes : 1;
  }
}

// Byte fallback: if any of a run of bytes is wrong, every one of them becomes U+FFFD. A run is
// therefore no text until it has ended.
static void emit_run(op_frame *op, gk_text_stream *s) {
  span run = waiting_bytes(s);
  if (valid_bytes(run) == run.bytes) {
    emit(op, s, run);
  } else {
    for (size_t i = 0; i < run.bytes; i++) emit(op, s, span_of(REPLACEMENT_CHARACTER));
  }
  s->progress.done = s->bytes.bytes;
}

static span replace_in(op_frame *op, gk_text_stream *s, span spelling) {
  const decoder *d = &s->tokenizer->decoder;
  if (d->from.bytes == 0) return spelling;
  s->replaced.bytes = 0;
  for (const char *at; (at = memmem(spelling.at, spelling.bytes, d->from.data, d->from.bytes));) {
    size_t start = (size_t)(at - spelling.at);
    add_text(op, &s->replaced, span_part(spelling, 0, start));
    if (s->progress.has_begun || !d->drops_in_first) add_text(op, &s->replaced, array_text(&d->to));
    spelling = span_part(spelling, start + d->from.bytes, spelling.bytes);
  }
  add_text(op, &s->replaced, spelling);
  return array_text(&s->replaced);
}

// A token with any character outside the alphabet stands for its own UTF-8.
static void add_level_bytes(op_frame *op, gk_text_stream *s, span spelling) {
  unsigned char *to = array_room(op, &s->bytes, spelling.bytes);
  size_t count = 0;
  for (size_t at = 0; to && at < spelling.bytes;) {
    int byte = character_byte(next_character(spelling, &at));
    if (byte < 0) {
      add_text(op, &s->bytes, spelling);
      return;
    }
    to[count++] = (unsigned char)byte;
  }
  s->bytes.bytes += count;
}

// The byte of a token such as <0x0A>, or -1.
static int fallback_byte(span spelling) {
  if (spelling.bytes != 6 || !span_starts(spelling, span_of("<0x")) || spelling.at[5] != '>') {
    return -1;
  }
  char digits[] = {spelling.at[3], spelling.at[4], 0};
  return strspn(digits, "0123456789abcdefABCDEF") == 2 ? (int)strtol(digits, NULL, 16) : -1;
}

static void take_token(op_frame *op, gk_text_stream *s, const token *t) {
  const decoder *d = &s->tokenizer->decoder;
  span spelling = replace_in(op, s, spelling_of(&s->tokenizer->vocabulary, t));
  int byte = d->bytes == BYTES_FALLBACK ? fallback_byte(spelling) : -1;
  if (d->bytes == BYTES_LEVEL) {
    add_level_bytes(op, s, spelling);
  } else if (byte >= 0) {
    ARRAY_PUSH(op, &s->bytes, unsigned char, (unsigned char)byte);
  } else {
    emit_run(op, s);
    if (d->adds_spaces && s->progress.has_begun) emit(op, s, span_of(" "));
    emit(op, s, spelling);
  }
  s->progress.has_begun = true;
}

static void restart(gk_text_stream *s) {
  s->progress = (progress){.strip_count = s->tokenizer->decoder.strip_count};
}

static void push(op_frame *op, gk_text_stream *s, const int32_t *ids, size_t count, bool finish) {
  progress before = s->progress;
  size_t bytes_before = s->bytes.bytes;
  s->text.bytes = 0;
  for (size_t i = 0; i < count && op_ok(op); i++) {
    const token *t = token_of(&s->tokenizer->vocabulary, ids[i]);
    if (t && !(t->is_special && s->skips_special)) take_token(op, s, t);
  }
  if (s->tokenizer->decoder.bytes == BYTES_LEVEL) {
    emit_characters(op, s, finish);
  } else if (finish) {
    emit_run(op, s);
  }
  char *end = array_room(op, &s->text, 1);
  if (!end || !op_ok(op)) {
    s->progress = before;
    s->bytes.bytes = bytes_before;
    return;
  }
  *end = 0;
  span waiting = waiting_bytes(s);
  if (s->progress.done > 0) memmove(s->bytes.data, waiting.at, waiting.bytes);
  s->bytes.bytes = waiting.bytes;
  s->progress.done = 0;
  if (finish) restart(s);
}

gk_status gk_text_stream_push(gk_context *cx, gk_text_stream *stream, const int32_t *ids,
                              size_t count, bool finish, const char **text, size_t *bytes) {
  op_frame op = op_begin(cx, "tokenizer.decode");
  if (OP_REQUIRE(&op, stream, "the stream is missing") &&
      OP_REQUIRE(&op, ids || count == 0, "ids are missing")) {
    push(&op, stream, ids, count, finish);
  }
  *text = op_ok(&op) ? stream->text.data : NULL;
  *bytes = op_ok(&op) ? stream->text.bytes : 0;
  return op_end(&op);
}

gk_status gk_text_stream_create_sized(gk_context *cx, gk_tokenizer *tokenizer,
                                      const gk_decode_options *options, gk_text_stream **out,
                                      size_t options_size) {
  op_frame op = op_begin(cx, "tokenizer.decode");
  gk_decode_options o = OP_OPTIONS(&op, gk_decode_options, options, options_size);
  *out = OP_REQUIRE(&op, tokenizer, "the tokenizer is missing") ? calloc(1, sizeof **out) : NULL;
  if (have_memory(&op, *out)) {
    **out = (gk_text_stream){gk_tokenizer_retain(tokenizer), o.skip_special != 0};
    restart(*out);
  }
  return op_end(&op);
}

void gk_text_stream_release(gk_text_stream *stream) {
  if (!stream) return;
  gk_tokenizer_release(stream->tokenizer);
  free(stream->bytes.data);
  free(stream->replaced.data);
  free(stream->text.data);
  free(stream);
}
