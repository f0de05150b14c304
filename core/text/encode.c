// Text to ids. Each step hands its pieces to the next as it finds them, so the recursion is as deep
// as the list of steps, and a step needs only one buffer for what it rewrites.
#include "text/tokenizer.h"

// ---- Splitting ----

// Matches and the text between them come as parts. Neighbours that belong together join the piece
// that is held, and any other part first sends that on.
typedef struct {
  encoder *e;
  int index;
  span held;
  bool after_delimiter;
} splitter;

static bool joins(behavior how, bool after_delimiter, bool is_delimiter) {
  switch (how) {
    case MERGED_WITH_PREVIOUS: return is_delimiter && !after_delimiter;
    case MERGED_WITH_NEXT: return after_delimiter && !is_delimiter;
    case CONTIGUOUS: return is_delimiter == after_delimiter;
    default: return false;
  }
}

static void take_part(splitter *s, span part, bool is_match) {
  if (part.bytes == 0) return;
  const step *own = &s->e->tokenizer->steps[s->index];
  bool is_delimiter = is_match != own->inverts;
  if (joins(own->behavior, s->after_delimiter, is_delimiter)) {
    s->held.bytes += part.bytes;
  } else {
    run_steps(s->e, s->index + 1, s->held);
    s->held = span_part(part, 0, is_delimiter && own->behavior == REMOVED ? 0 : part.bytes);
  }
  s->after_delimiter = is_delimiter;
}

static void split(encoder *e, int index, span piece) {
  const pcre2_code *pattern = e->tokenizer->steps[index].pattern;
  splitter s = {e, index, span_part(piece, 0, 0)};
  size_t done = 0, start, end;
  for (; find_match(e->op, &e->matcher, pattern, piece, done, &start, &end); done = end) {
    take_part(&s, span_part(piece, done, start), false);
    take_part(&s, span_part(piece, start, end), true);
  }
  take_part(&s, span_part(piece, done, piece.bytes), false);
  run_steps(e, index + 1, s.held);
}

// ---- Rewriting ----

#define MOST_GROWTH 256

// A few steps that each double the text would otherwise fill the memory.
static bool may_write(encoder *e, size_t bytes) {
  return OP_REQUIRE(e->op, e->written + bytes <= MOST_GROWTH * (e->text.bytes + MOST_GROWTH),
                    "the tokenizer's steps make the text too long: over %d times its size",
                    MOST_GROWTH);
}

static void replace(encoder *e, const step *own, span piece, array *out) {
  size_t done = 0, start, end;
  for (; find_match(e->op, &e->matcher, own->pattern, piece, done, &start, &end); done = end) {
    add_text(e->op, out, span_part(piece, done, start));
    if (may_write(e, out->bytes)) add_text(e->op, out, array_text(&own->text));
  }
  add_text(e->op, out, span_part(piece, done, piece.bytes));
}

static void prepend(encoder *e, const step *own, span piece, array *out) {
  bool is_present =
      own->unless_present && (*piece.at == ' ' || span_starts(piece, array_text(&own->text)));
  if (!is_present && (!own->only_first || piece.at == e->text.at)) {
    add_text(e->op, out, array_text(&own->text));
  }
  add_text(e->op, out, piece);
}

static void spell_bytes(encoder *e, span piece, array *out) {
  unsigned char *to = array_room(e->op, out, 2 * piece.bytes);
  size_t bytes = 0;
  for (size_t i = 0; to && i < piece.bytes; i++) {
    int32_t code = byte_character((unsigned char)piece.at[i]);
    if (code >= 0x80) to[bytes++] = (unsigned char)(0xC0 | code >> 6);
    to[bytes++] = (unsigned char)(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
  }
  out->bytes = bytes;
}

void run_steps(encoder *e, int index, span piece) {
  if (piece.bytes == 0 || !op_ok(e->op)) return;
  if (index == e->tokenizer->step_count) {
    e->normalized ? (void)add_text(e->op, e->normalized, piece) : encode_word(e, piece);
    return;
  }
  const step *own = &e->tokenizer->steps[index];
  array *out = &e->rewritten[index];
  out->bytes = 0;
  switch (own->kind) {
    case STEP_ADDED: split_on_added(e, index, piece); return;
    case STEP_SPLIT: split(e, index, piece); return;
    case STEP_NORMALIZE: normalize(e->op, own->form, piece, out); break;
    case STEP_REPLACE: replace(e, own, piece, out); break;
    case STEP_PREPEND: prepend(e, own, piece, out); break;
    case STEP_BYTES: spell_bytes(e, piece, out); break;
  }
  e->written += out->bytes;
  if (may_write(e, 0)) run_steps(e, index + 1, array_text(out));
}

// ---- The call ----

void encoder_free(encoder *e) {
  for (int i = 0; i < MAX_STEPS; i++) free(e->rewritten[i].data);
  free(e->symbols.data);
  free(e->queue.data);
  matcher_free(&e->matcher);
}

gk_status gk_tokenizer_encode_sized(gk_context *cx, const gk_tokenizer *tokenizer, const char *text,
                                    size_t bytes, const gk_encode_options *options, int32_t **ids,
                                    size_t *count, size_t options_size) {
  op_frame op = op_begin(cx, "tokenizer.encode");
  gk_encode_options o = OP_OPTIONS(&op, gk_encode_options, options, options_size);
  encoder e = {.op = &op, .tokenizer = tokenizer, .text = {text ? text : "", bytes}};
  if (OP_REQUIRE(&op, tokenizer, "the tokenizer is missing") &&
      OP_REQUIRE(&op, text || bytes == 0, "text is missing") &&
      OP_REQUIRE(&op, o.added >= GK_ADDED_ORDINARY && o.added <= GK_ADDED_NONE,
                 "added must be a gk_added_tokens, got %" PRId64, o.added)) {
    size_t valid = valid_bytes(e.text);
    OP_REQUIRE(&op, valid == bytes, "text is not valid UTF-8: it has the byte 0x%02X at offset %zu",
               (unsigned char)e.text.at[valid], valid);
    e.added = (gk_added_tokens)o.added;
    run_steps(&e, 0, e.text);
  }
  encoder_free(&e);
  if (!op_ok(&op)) free(e.ids.data);
  *ids = op_ok(&op) ? e.ids.data : NULL;
  *count = op_ok(&op) ? COUNT(e.ids, int32_t) : 0;
  return op_end(&op);
}
